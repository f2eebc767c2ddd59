format: tst calibrated model
format_version: 7
method: shift-temperature
thresholds:
  error_rate: null
  confidence: 0.95
  coverage: null
  per_class: false
  guaranteed: false
  abstain_below: 0.0
  shortlist_from: 0.0
  ood_acceptance: 0.95
  ood_below: 0.9927822947502136
  class_bias: 0.0
  unusual_above: 0.40718331933021545
  margin_offset: 0.03781008720397949
  margin_slope: 1.3038724660873413
held_out:
  role: set-aside
  pool: 60
  knows_shift: false
  digest: 231480d5158ffea9bfd4a9c20d7b3c9a
backbone:
  architecture: transformers
  model_args: {}
  outputs: 9
  taps:
  - position: 0
    channels: 8
  - position: 1
    channels: 8
  - position: 3
    channels: 8
  preprocessing:
    size:
    - 8
    - 8
    resize: null
    interpolation: bilinear
    round_crop: true
    mean:
    - 0.5
    - 0.5
    - 0.5
    std:
    - 0.5
    - 0.5
    - 0.5
  digest: 4f926dde69ad4e3df67b47d0e1ad40be
calibrator:
  kind: shift-temperature
  capacity: plain
linear:
  method: linear-probe
  nll: 0.012616776104550809
  served_nll: 0.00937890651402995
  images: 12
onnx:
  digest: b527c80edbec23c89ecbb702eb287cd2
  difference: 5.810322003529933e-06
origin: {}
classes:
- Coat
- Sandal
- Trouser
