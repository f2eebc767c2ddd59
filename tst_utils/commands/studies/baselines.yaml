title: TST and V-TST beside the usual baselines, on CIFAR-10
reference: ce/temperature
bases:
  ce: {recipe: quick, seeds: 1-3}
  focal: {recipe: quick, seeds: 1-3, loss: fl}
  smoothing: {recipe: quick, seeds: 1-3, label_smoothing: 0.1}
  mixup: {recipe: quick, seeds: 1-3, mixup: 0.2}
  oko: {recipe: quick, seeds: 1-3, loss: oko}
  augmix: {recipe: quick, seeds: 1-3, augment: augmix}
heads:
  - {method: [tst, vtst], latent_dim: 128}
seeds: 0
evaluation: {shift: official, ood: [svhn, cifar100], calibrators: [laplace], mc_samples: [10]}
