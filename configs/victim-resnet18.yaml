# A victim for ATOA's tables. For the paper's size: --model.width 1 --trainer.max_epochs 60
data: cifar10
batch_size: 64
model:
  class_path: ImageClassifier
  init_args:
    architecture: resnet18
    width: 0.25
    lr: 0.05
    class_names: cifar10
trainer:
  max_epochs: 6
  precision: bf16-mixed
