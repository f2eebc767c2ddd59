title: Five samples of z in V-TST's training
tables: [8]
bases:
  wrn-ce: {dataset: cifar10, model: wrn-28-10}
heads:
  - {method: vtst, train_samples: [1, 5], latent_dim: [32, 128]}
evaluation: {shift: official, ood: [svhn, cifar100], calibrators: [temperature-truncated]}
