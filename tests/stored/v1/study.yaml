title: A stored study
bases:
  small: {dataset: demo, model: cnn, epochs: 2, limit: 45, batch_size: 32, lr: 0.05, optimizer: sgd}
heads:
  - {method: [tst, vtst], latent_dim: 2, epochs: 2}
seeds: 0
evaluation: {shift: none, ood: none, resamples: 100, mc_samples: [2]}
