format: tst run
format_version: 4
settings:
  data_dir: null
  cache_dir: null
  encoding: null
  label_column: null
  group_column: null
  skip_unlabelled: false
  path_column: null
  split_column: null
  images: null
  class_level: null
  skip_masks: false
  as_is: false
  value_range: []
  background: null
  dataset: /data/patients.parquet
  model: cnn
  recipe: paper
  out: run
  loss: ce
  epochs: 2
  batch_size: 8
  lr: 0.003
  seed: 1
  limit: null
  init: null
  init_weights: null
  select: loss
  precision: auto
  optimizer: adam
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
  epochs: 2
  selected_epoch: 1
  validation:
    accuracy: 100.0
    nll: 0.09286260066760911
    loss: 0.09286260066760911
    ece: 7.877797684456861
  model:
    architecture: cnn
    model_args: {}
    outputs: 2
    preprocessing:
      size:
      - 32
      - 32
      resize: null
      interpolation: bicubic
      round_crop: false
      mean:
      - 0.485
      - 0.456
      - 0.406
      std:
      - 0.229
      - 0.224
      - 0.225
    digest: 5b18a45266a2afaff1700d3a99afb5f5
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
    images: 39
    rows: 9833774ec508fa98af37f050d07c8bef
    pixels: 732f7e82e9a2576132efc408cd525a26
  val:
    images: 9
    rows: 783b3f8347aef689489cc1de47bcba23
    pixels: b4347577d475c2ed4df91f94065528d1
  test:
    images: 12
    rows: b45bbd13e8ff8b374f585b0426e17c91
    pixels: 09255db5b672ac07a04e66fa750e3695
sources:
  train: 51807e7103e70b3a1091565b4d4e452c
  val: 51807e7103e70b3a1091565b4d4e452c
  test: 51807e7103e70b3a1091565b4d4e452c
files:
  train: 6c36387ce36c5725e5cecb901793e5d9
  val: 9aeb89ce63a4fe755f6351ad7f29b85c
  test: 84b74924ccf230f90f819c33e0450425
model_files: null
code: {}
classes:
- Sandal
- Trouser
