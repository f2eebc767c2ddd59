title: WRN-28-10 on CIFAR-100
tables: [1, 2, 13, 14]
bases:
  wrn-cifar100: {dataset: cifar100, model: wrn-28-10}
  wrn-cifar100-seed2: {dataset: cifar100, model: wrn-28-10, seed: 2}
heads:
  - {method: tst, latent_dim: 512, bases: [wrn-cifar100]}
  - {method: vtst, latent_dim: [128, 512], bases: [wrn-cifar100]}
evaluation: {shift: official, ood: [svhn, cifar10], calibrators: [temperature-truncated]}
