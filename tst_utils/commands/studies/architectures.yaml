title: ResNet-50 and EfficientNet-B5 on CIFAR-10
tables: [5]
bases:
  resnet50: {dataset: cifar10, model: resnet50}
  efficientnet-b5: {dataset: cifar10, model: efficientnet-b5}
heads:
  - {method: tst, latent_dim: 128}
  - {method: vtst, latent_dim: [32, 128]}
evaluation: {shift: official, ood: [svhn, cifar100], calibrators: [temperature-truncated]}
