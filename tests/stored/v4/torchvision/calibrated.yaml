format: tst calibrated model
format_version: 4
method: temperature
thresholds:
  error_rate: 0.3
  confidence: 0.95
  coverage: null
  per_class: false
  guaranteed: false
  abstain_below: 0.755467414855957
  shortlist_from: 0.0
  ood_acceptance: null
  ood_below: null
  class_bias: 0.0
held_out:
  role: shared
  pool: 38
  digest: ac12ea0e00ce9346bee7b8859a3de097
backbone:
  architecture: torchvision:squeezenet1_1
  model_args: {}
  outputs: 3
  output_name: logits
  output_kind: logits
  preprocessing:
    size:
    - 32
    - 32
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
  digest: b7f9e77f57922d63e1773425d96d0ce7
  features: false
calibrator:
  kind: temperature
origin: {}
classes:
- Trouser
- Sandal
- Coat
