# GreedyFool's table 4: success with random targets. The paper's limit is 10000.
data: cifar10
limit: 100
targets: random
models:
  NIN: cifar10-nin
attacks:
  GreedyFool: {}
  GreedySwap: {}
  PGD0: {pixels: [10, 20]}
  σ-PGD0: {attack: SigmaPGD0, pixels: 100}
