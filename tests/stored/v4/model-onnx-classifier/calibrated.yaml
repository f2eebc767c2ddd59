format: tst calibrated model
format_version: 4
method: vector-scaling
thresholds:
  error_rate: 0.3
  confidence: 0.95
  coverage: null
  per_class: false
  guaranteed: false
  abstain_below: 0.37092071771621704
  shortlist_from: 0.0
  ood_acceptance: null
  ood_below: null
  class_bias: 0.0
held_out:
  role: shared
  pool: 38
  digest: 9733a05934e16d2b3d244892e3a111cc
backbone:
  architecture: onnx-classifier
  model_args: {}
  outputs: 4
  output_name: scores
  output_kind: logits
  preprocessing:
    size:
    - 8
    - 8
    resize: null
    interpolation: bilinear
    round_crop: true
    value_range:
    - 0.0
    - 4095.0
    background: black
    mean:
    - 0.5
    - 0.5
    - 0.5
    std:
    - 0.5
    - 0.5
    - 0.5
  digest: 476170f6ff2a040f2ebb5d5717de68f0
  features: false
calibrator:
  kind: vector-scaling
origin: {}
classes:
- Bag
- Trouser
- Sandal
- Coat
