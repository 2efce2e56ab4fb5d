# `make demo`: an imperceptible attack on real photographs, with the bundled distortion map.
model: timm:resnet18.a1_in1k
data: samples
limit: 3
attack:
  class_path: GreedySwap
  init_args:
    distortion: natural
    budget: 160
wandb:
  images: true
