batch_size: 4
data: data.npz
limit: null
model:
  class_path: sparsegan.training.ImageClassifier
  init_args:
    architecture: nin
    class_names: null
    flip: true
    lr: 0.1
    shift: 3
    size: 12
    weight_decay: 0.001
    width: 0.02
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
