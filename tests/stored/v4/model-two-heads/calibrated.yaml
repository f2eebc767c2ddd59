format: tst calibrated model
format_version: 4
method: temperature
thresholds:
  error_rate: 0.3
  confidence: 0.95
  coverage: null
  per_class: false
  guaranteed: false
  abstain_below: 0.568966805934906
  shortlist_from: 0.0
  ood_acceptance: 0.95
  ood_below: 0.3690987229347229
  class_bias: 0.0
held_out:
  role: shared
  pool: 38
  digest: 2364e5ca01e135ed8e05a0f295f70587
backbone:
  architecture: transformers
  model_args: {}
  outputs: 3
  preprocessing:
    size:
    - 8
    - 8
    resize:
    - 8
    - 8
    interpolation: bicubic
    round_crop: false
    mean:
    - 0.5
    - 0.5
    - 0.5
    std:
    - 0.5
    - 0.5
    - 0.5
  digest: a47633396da1d5efc63ed0eed425ef76
calibrator:
  kind: temperature
origin: {}
classes:
- Trouser
- Sandal
- Coat
