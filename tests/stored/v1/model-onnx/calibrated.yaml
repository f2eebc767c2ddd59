format: tst calibrated model
format_version: 1
method: base
thresholds:
  error_rate: 0.05
  abstain_below: 2.0
  ood_acceptance: 0.95
  ood_below: -0.10313443839550018
backbone:
  architecture: onnx
  digest: b768052bd461be78aa1f5669101f1ee4
  preprocessing:
    size:
    - 2
    - 2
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
origin:
  settings:
    data_dir: null
    cache_dir: null
    model: module:Sequential
    data: images
    out: onnx
    error_rate: 0.05
    latent_dims: []
    members: 3
    shift_aware: false
    shift: none
    ood:
    - none
    keep_all_classes: false
    limit: null
    split_seed: 0
    skip_damaged: false
    precision: fp32
  inputs: 1187043d108c15825a9369209873d68c
  summary:
  - 'Change nothing: no candidate beat the model as it is by more than noise.'
  - On the 6 test images it has accuracy 50.00, ECE 19.01 and NLL 1.0760. A perfectly
    calibrated model would show an ECE of about 31.21 on so many.
  - Against temperature scaling (ECE 7.53, NLL 1.0747), its NLL is within noise.
  - Aiming at an error rate of 5.0%, it answers 0.0% of the test images. It flags
    0.0% of them as OOD.
classes:
- Coat
- Sandal
- Trouser
