# GreedyFool's table 5: transfer against kappa. The paper attacks DenseNet-161.
# Set --data to images with ImageNet labels.
data: samples
limit: 24
attack.reduce: false
models:
  ResNet-50: timm:resnet50.tv_in1k
attacks:
  kappa 0: {attack: GreedyFool, kappa: 0}
  kappa 3: {attack: GreedyFool, kappa: 3}
  kappa 6: {attack: GreedyFool, kappa: 6}
then: transfer --model timm:vgg16.tv_in1k timm:resnet18.a1_in1k
