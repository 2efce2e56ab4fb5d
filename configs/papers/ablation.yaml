# GreedyFool's table 7, on CIFAR-10: the increase stage, the reduce stage and the map.
# As in the paper, the map only selects the pixels, and perturbations may be chromatic.
data: cifar10
skip: 1650
limit: 2350
save_images: false
attack.eps: 10
attack.grey: false
models:
  NIN: cifar10-nin
attacks:
  Increase: {attack: GreedyFool, reduce: false}
  Increase and reduce: {attack: GreedyFool}
  Increase with the map: {attack: GreedyFool, reduce: false, distortion: cifar10-paper}
  Increase and reduce with the map: {attack: GreedyFool, distortion: cifar10-paper}
then: detect --detector cnn --steps 700
