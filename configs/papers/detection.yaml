# GreedyFool's table 6, on CIFAR-10: detection accuracy with and without a distortion map.
data: cifar10
skip: 1650
limit: 2350
save_images: false
attack.eps: 10
models:
  NIN: cifar10-nin
attacks:
  GreedyFool: {}
  GreedyFool grey: {attack: GreedyFool, grey: true}
  GreedyFool sigma: {attack: GreedyFool, distortion: sigma}
  GreedyFool learned: {attack: GreedyFool, distortion: cifar10-paper}
  I-FGSM: {attack: IFGSM, eps: 4}
then: detect --detector cnn --steps 700
