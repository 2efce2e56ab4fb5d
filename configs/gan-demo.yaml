# Trains a distortion map on the sample photos, in about a minute on a CPU.
data: samples
model:
  class_path: DistortionGAN
trainer:
  max_steps: 400
wandb:
  images: true
