format: tst calibrated model
format_version: 6
method: tst-l1
thresholds:
  error_rate: 0.5
  confidence: 0.95
  coverage: null
  per_class: false
  guaranteed: true
  abstain_below: 0.48947232961654663
  shortlist_from: 0.0
  ood_acceptance: 0.95
  ood_below: 0.9832916259765625
  class_bias: 0.0
held_out:
  role: set-aside
  pool: 102
  knows_shift: false
  digest: 43e6a8caa115de35525261fb76056ae4
backbone:
  architecture: transformers
  model_args: {}
  outputs: 2
  preprocessing:
    size:
    - 16
    - 16
    resize: 18
    interpolation: bicubic
    round_crop: false
    mean:
    - 0.0
    - 0.0
    - 0.0
    std:
    - 1.0
    - 1.0
    - 1.0
    bgr: true
  digest: f77e8410221a0638f93ec6286cb302bd
calibrator:
  kind: first-seed
  method: tst
  shape:
    features: 8
    classes: 3
    latent_dim: 128
    layers: 1
  seeds:
  - 0
onnx:
  digest: 901c7430083018eb35a27d87a4a47010
  difference: 4.123832814117989e-07
origin: {}
classes:
- Coat
- Sandal
- Trouser
