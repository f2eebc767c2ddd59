title: What the paper proposes as future work
bases:
  wrn-ce: {seeds: 1-3}
  wrn: {loss: [fl, oko], seeds: 1-3}
  # Less and more augmentation
  wrn-unaugmented: {augment: "off", seeds: 1-3}
  wrn-trivial: {augment: trivial, seeds: 1-3}
  wrn-augmix: {augment: augmix, seeds: 1-3}
  # Focal loss on other networks, and with more classes
  resnet50: {model: resnet50, loss: [ce, fl], seeds: 1-3}
  efficientnet-b5: {model: efficientnet-b5, loss: [ce, fl], seeds: 1-3}
  cifar100: {dataset: cifar100, loss: [ce, fl], seeds: 1-3}
heads:
  - {method: [tst, vtst], latent_dim: 128}
  # A focal second stage, which keeps the epoch with the lowest loss, or with the lowest ECE
  - method: [tst, vtst]
    loss: fl
    select: [loss, ece]
    bases: [wrn-ce, wrn-fl, resnet50-fl, efficientnet-b5-fl, cifar100-fl]
  # Larger Z
  - {method: [tst, vtst], latent_dim: [512, 1024], bases: [wrn-ce, wrn-fl, cifar100]}
  # OKO in the second stage
  - {method: [tst, vtst], loss: oko, bases: [wrn-ce, wrn-oko]}
seeds: 0-2
evaluation: {shift: official, mc_samples: [10]}
