format: tst head
format_version: 1
settings:
  data_dir: null
  cache_dir: null
  base: run
  method: vtst
  latent_dim: 2
  layers: 3
  loss: ce
  train_samples: 1
  kl_weight: 1.0
  seeds:
  - 0-1
  epochs: 2
  batch_size: 256
  lr: 0.0001
  views: 1
  select: loss
  patience: null
  reestimate_bn: false
  name: vtst-z2
  precision: null
features: 84
classes: 9
base_digest: edaf5a30e5517b4c62c4e489f4b57560
environment:
  precision: fp32
  hardware:
    device: CPU (AMD EPYC)
    processes: 1
    threads: 1
  versions:
    tst: 0.1.0
    python: 3.11.7
    torch: 2.14.1
    torchvision: 0.29.1
    accelerate: 1.16.0
    datasets: 5.2.0
    transformers: 5.27.1
    numpy: 2.4.6
    pillow: 13.0.0
