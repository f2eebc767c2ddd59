title: The depth of the head
tables: [6, 7]
bases:
  wrn-ce: {dataset: cifar10, model: wrn-28-10}
heads:
  - {method: tst, layers: 1}
  - {method: tst, layers: 4, latent_dim: [10, 128]}
  - {method: vtst, layers: 4, latent_dim: [32, 128]}
evaluation: {shift: official, ood: [svhn, cifar100], calibrators: [temperature-truncated]}
