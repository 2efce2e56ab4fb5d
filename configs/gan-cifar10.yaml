# Trains the bundled `cifar10` distortion map.
data: cifar10
limit: 24000
batch_size: 24
model:
  class_path: DistortionGAN
trainer:
  max_steps: 5000
wandb:
  images: true
