format: tst head
format_version: 1
settings:
  data_dir: null
  cache_dir: null
  base: study/bases/demo-wrn-10-1-ce-37506620
  method: tst
  latent_dim: 2
  layers: 3
  loss: ce
  train_samples: 1
  kl_weight: 1.0
  seeds:
  - '0'
  epochs: 1
  batch_size: 256
  lr: 0.0001
  views: 1
  select: loss
  patience: null
  reestimate_bn: false
  name: tst-z2-epochs1
  precision: null
  checkpoint_minutes: 10.0
features: 64
classes: 9
base_digest: 7f3a8d6e5b3f93527dbb4c30521f5c88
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
code: {}
