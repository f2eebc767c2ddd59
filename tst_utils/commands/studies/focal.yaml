title: Focal loss in either stage
tables: [9, 10, 12]
figures: [2]
bases:
  wrn-ce: {dataset: cifar10, model: wrn-28-10}
  wrn-fl: {dataset: cifar10, model: wrn-28-10, loss: fl}
  wrn-fla: {dataset: cifar10, model: wrn-28-10, loss: fla}
heads:
  - {method: tst, latent_dim: 128}
  - {method: vtst, latent_dim: [32, 128]}
  - {method: [tst, vtst], latent_dim: 128, loss: fl, bases: [wrn-ce, wrn-fl]}
  - {method: [tst, vtst], latent_dim: 128, loss: fla, bases: [wrn-fla]}
  - {method: vtst, latent_dim: 32, loss: fla, bases: [wrn-fla]} # Figure 2
evaluation: {shift: official, ood: [svhn, cifar100], calibrators: [temperature-truncated]}
