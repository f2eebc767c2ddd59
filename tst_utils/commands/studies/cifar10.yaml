title: WRN-28-10 on CIFAR-10
tables: [1, 2, 13, 14]
bases:
  wrn-ce: {dataset: cifar10, model: wrn-28-10}
heads:
  - {method: tst, latent_dim: 128}
  - {method: vtst, latent_dim: [32, 128]}
evaluation: {shift: official, ood: [svhn, cifar100], calibrators: [temperature-truncated]}
