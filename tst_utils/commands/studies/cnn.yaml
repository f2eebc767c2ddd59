title: A small CNN on CIFAR-10
tables: [3]
bases:
  cnn: {dataset: cifar10, model: cnn}
heads:
  - {method: tst, latent_dim: [32, 128]}
  - {method: vtst, latent_dim: [128, 512]}
evaluation: {shift: none, ood: none, calibrators: [temperature-truncated]}
