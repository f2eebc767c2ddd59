title: The latent size Z, chosen on validation
choose: latent_dim
bases:
  wrn-ce: {dataset: cifar10, model: wrn-28-10}
heads:
  - {method: [tst, vtst], latent_dim: [8, 32, 128, 256, 512]}
evaluation: {shift: official, ood: [svhn, cifar100], calibrators: [temperature-truncated]}
