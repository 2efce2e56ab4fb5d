# Trains the bundled `cifar10-paper` distortion map: GreedyFool's own objective, against dense noise.
data: cifar10
limit: 24000
model:
  class_path: DistortionGAN
  init_args:
    objective: paper
trainer:
  max_steps: 600
wandb:
  images: true
