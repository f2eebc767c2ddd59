format: tst calibrated model
format_version: 2
method: shift-temperature
thresholds:
  error_rate: 0.05
  abstain_below: 2.0
  ood_acceptance: 0.95
  ood_below: 0.8377051949501038
backbone:
  architecture: transformers
  model_args: {}
  outputs: 9
  preprocessing:
    size:
    - 8
    - 8
    resize:
    - 8
    - 8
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
  digest: 4f926dde69ad4e3df67b47d0e1ad40be
calibrator:
  kind: shift-temperature
origin: {}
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
