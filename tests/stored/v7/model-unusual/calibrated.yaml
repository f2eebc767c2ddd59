format: tst calibrated model
format_version: 7
method: linear-probe
thresholds:
  error_rate: 0.5
  confidence: 0.95
  coverage: null
  per_class: false
  guaranteed: true
  abstain_below: 0.449922651052475
  shortlist_from: 0.0
  ood_acceptance: 0.95
  ood_below: 0.9380527138710022
  class_bias: 0.0
  unusual_above: 0.39381811022758484
  margin_offset: 0.2783139646053314
  margin_slope: 0.9541151523590088
held_out:
  role: set-aside
  pool: 150
  knows_shift: false
  digest: a641ac240caed0750339dbc134ff4a68
backbone:
  architecture: transformers
  model_args: {}
  outputs: 2
  taps:
  - position: 0
    channels: 4
  - position: 1
    channels: 8
  - position: 2
    channels: 8
  preprocessing:
    size:
    - 16
    - 16
    resize:
    - 16
    - 16
    interpolation: bilinear
    round_crop: false
    mean:
    - 0.5
    - 0.5
    - 0.5
    std:
    - 0.5
    - 0.5
    - 0.5
  digest: f77e8410221a0638f93ec6286cb302bd
calibrator:
  kind: base
onnx:
  digest: e651e7c1ca52202d3b771c902d95108e
  difference: 4.016918369598166e-07
origin: {}
classes:
- Coat
- Sandal
- Trouser
