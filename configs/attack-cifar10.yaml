# The strongest evaluation (Audit) of the bundled CIFAR-10 classifier.
model: cifar10-nin
data: cifar10
limit: 1000
attack: Audit
wandb:
  images: true
