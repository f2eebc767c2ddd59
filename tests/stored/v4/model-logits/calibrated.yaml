format: tst calibrated model
format_version: 4
method: vector-scaling
thresholds:
  error_rate: 0.3
  confidence: 0.95
  coverage: null
  per_class: false
  guaranteed: false
  abstain_below: 0.3962714970111847
  shortlist_from: 0.0
  ood_acceptance: null
  ood_below: null
  class_bias: 0.0
held_out:
  role: shared
  pool: 38
  digest: 77f266abffbb9093af62984b6e4dc566
backbone:
  architecture: onnx
  digest: cb6d39ffd8701df4301154ca775ea0cd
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
  features: false
origin: {}
classes:
- Trouser
- Sandal
- Coat
