# GreedyFool's figure 3, on CIFAR-10: from the gradient's direction to its sign.
data: cifar10
limit: 300
at: [10, 20, 50, 100]
attack.eps: 10
attack.reduce: false
models:
  NIN: cifar10-nin
attacks:
  Direction: {attack: GreedyFool, sign: 0}
  25% saturated: {attack: GreedyFool, sign: 25}
  50% saturated: {attack: GreedyFool, sign: 50}
  75% saturated: {attack: GreedyFool, sign: 75}
  Sign: {attack: GreedyFool, sign: 100}
