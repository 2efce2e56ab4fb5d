# wandb sweep configs/sweep.yaml, then wandb agent with the id that it prints.
project: sparsegan
method: grid
metric:
  name: mean_pixels
  goal: minimize
parameters:
  attack:
    values: [GreedyFool, GreedySwap]
  attack.eps:
    values: [10, 100, 255]
  attack.distortion:
    values: [sigma, cifar10]
command:
  - sparsegan
  - attack
  - --config=configs/attack-cifar10.yaml
  - ${args}
