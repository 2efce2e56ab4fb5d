# Trains the bundled `natural` distortion map.
data: samples
batch_size: 24
model:
  class_path: DistortionGAN
trainer:
  max_steps: 2000
wandb:
  images: true
