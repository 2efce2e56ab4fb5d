# Trains the bundled `cifar10-hardened` classifier, for `sparsegan harden`.
model: cifar10-hardened-v1
data: cifar10
limit: 24000
held_out: 200
check_budget: 300
pixels: 5
pixel_factor: 8
tradeoff: 9
lr: 0.004
shift: 2
flip: true
batch_size: 64
trainer:
  max_steps: 2600
  val_check_interval: 2600
