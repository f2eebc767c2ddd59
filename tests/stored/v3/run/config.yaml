format: tst run
format_version: 3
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
  recipe: quick
  out: run
  loss: ce
  epochs: 3
  batch_size: 32
  lr: 0.2
  seed: 1
  limit: 45
  init: paper
  init_weights: null
  select: loss
  precision: auto
  optimizer: muon
  weight_decay: 0.02
  schedule: linear
  label_smoothing: 0.0
  augment: 'off'
  bn_momentum: 0.1
  image_size: null
  split_seed: 0
  skip_damaged: false
  grad_accum: 1
  compile: false
  checkpoint_minutes: 10.0
trained:
  epochs: 3
  selected_epoch: 3
  validation:
    accuracy: 24.444444444444443
    nll: 2.1387650357352364
    loss: 2.1387650357352364
    ece: 11.476540230026012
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
    digest: 4a6af22918dc980a3c30e6ca76d2cafd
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
