format: tst run
format_version: 2
settings:
  data_dir: null
  cache_dir: null
  encoding: null
  label_column: null
  skip_unlabelled: false
  path_column: null
  split_column: null
  images: null
  class_level: null
  skip_masks: false
  as_is: false
  value_range: []
  background: null
  dataset: demo
  model: wrn-10-1
  out: study/bases/demo-wrn-10-1-ce-37506620
  loss: ce
  epochs: 1
  batch_size: 32
  lr: 0.05
  seed: 1
  limit: 45
  init_weights: null
  select: loss
  precision: auto
  optimizer: sgd
  weight_decay: 0.0
  schedule: constant
  label_smoothing: 0.0
  augment: 'off'
  bn_momentum: 0.01
  image_size: null
  split_seed: 0
  skip_damaged: false
  grad_accum: 1
  compile: false
  checkpoint_minutes: 10.0
trained:
  epochs: 1
  selected_epoch: 1
  validation:
    accuracy: 4.444444444444445
    nll: 2.195374944474962
    loss: 2.195374944474962
    ece: 7.687802265423374
  model:
    architecture: wrn-10-1
    model_args: {}
    outputs: 9
    preprocessing:
      size:
      - 32
      - 32
      resize: null
      interpolation: bicubic
      round_crop: false
      mean:
      - 0.21
      - 0.21
      - 0.21
      std:
      - 0.33
      - 0.33
      - 0.33
    digest: 7f3a8d6e5b3f93527dbb4c30521f5c88
environments:
- precision: fp32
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
init_weights_digest: null
split:
  train:
    images: 45
    rows: d30657af81708b86c2a6429653ce43c8
    pixels: 2ca6e9770dcf8077400d6592aa7d39e9
  val:
    images: 45
    rows: 0792fd52659d7172d70396c192ff2d81
    pixels: 05f88d6c82decd50caded00140bbf82f
  test:
    images: 45
    rows: ee8a1880918c94db584422040b33064c
    pixels: cbe02794db23a93cc62ee7e3da49c546
files:
  train: b19b40cfbee8d4d16f9e023271e1e4f3
  val: 1cc4964a62364e08766c3e338b496836
  test: 3dcb540face36da8aeaa2bfc7b7047da
model_files: null
code: {}
classes:
- T-shirt/top
- Trouser
- Pullover
- Dress
- Coat
- Sandal
- Shirt
- Sneaker
- Ankle boot
