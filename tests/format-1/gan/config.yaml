batch_size: 4
data: data.npz
limit: null
model:
  class_path: sparsegan.training.DistortionGAN
  init_args:
    balance: 5.0
    colour: 0.0
    crop: 8
    lr: 0.001
    mean_rho: 0.5
    noise: 8.0
    weight: 0.894
    width: 1
out: null
root: null
seed: 0
shuffle: false
skip: 0
trainer:
  max_steps: 6
wandb:
  entity: null
  images: false
  mode: disabled
  name: null
  project: sparsegan
workers: 0
