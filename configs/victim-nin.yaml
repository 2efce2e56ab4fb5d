# Trains the bundled `cifar10-nin` classifier.
data: cifar10
limit: 24000
batch_size: 64
model:
  class_path: ImageClassifier
  init_args:
    architecture: nin
    width: 0.5
    class_names: cifar10
trainer:
  max_epochs: 26
  precision: bf16-mixed
