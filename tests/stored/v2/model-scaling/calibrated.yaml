format: tst calibrated model
format_version: 2
method: vector-scaling
thresholds:
  error_rate: 0.9
  abstain_below: 0.12467733025550842
  ood_acceptance: 0.95
  ood_below: 0.8597055673599243
backbone:
  architecture: cnn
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
  digest: edaf5a30e5517b4c62c4e489f4b57560
calibrator:
  kind: vector-scaling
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
