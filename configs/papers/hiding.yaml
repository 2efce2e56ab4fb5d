# For `sparsegan grid`: detection accuracy and perturbation size, with and without the bundled map.
data: cifar10
limit: 3300
label_column: none
save_images: false
attack.eps: 10
attack.budget: 70
models:
  NIN: cifar10-nin
attacks:
  No map: {attack: GreedySwap}
  Map: {attack: GreedySwap, distortion: cifar10}
then: detect --steps 7500
