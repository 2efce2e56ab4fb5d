model: model.py:build
data: data.npz
root: null
limit: null
skip: 0
shuffle: false
seed: 0
weights: model.safetensors
num_classes: null
size: null
crop: null
channels: null
mean: null
std: null
classes: null
targets: 0
mask: null
out: null
batch_size: 6
workers: 0
save_images: false
check_accuracy: true
wandb:
  mode: disabled
  project: sparsegan
  entity: null
  name: null
  images: false
attack:
  class_path: sparsegan.attacks.GreedySwap
  init_args:
    eps: 255
    kappa: 0.0
    seed: 0
    chunk: null
    precision: auto
    compile: false
    distortion: null
    percentiles:
    - 25.0
    - 70.0
    taper: false
    grey: null
    budget: 40
    enough: 1
trainer: {}
