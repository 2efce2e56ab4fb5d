# ATOA's table 4 and section 4.5, at equal passes. The paper's limit is 10000.
# First train each victim: sparsegan train --config victim-alexnet.yaml --out runs/alexnet
data: cifar10
limit: 200
attack.budget: 1500
models:
  AlexNet: runs/alexnet
  ResNet-18: runs/resnet18
  VGG-16: runs/vgg16
attacks: [ATOA, OnePixel]
then: transfer --model runs/alexnet runs/resnet18 runs/vgg16
