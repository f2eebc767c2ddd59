title: A stored study of a WRN
bases:
  small: {dataset: demo, model: wrn-10-1, epochs: 1, limit: 45, batch_size: 32, lr: 0.05, optimizer: sgd}
heads:
  - {method: tst, latent_dim: 2, epochs: 1}
seeds: 0
evaluation: {shift: none, ood: none, resamples: 100}
