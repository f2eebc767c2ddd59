format: tst calibrated model
format_version: 3
method: temperature
thresholds:
  error_rate: 0.5
  confidence: 0.95
  coverage: 0.97
  per_class: false
  guaranteed: true
  abstain_below: 0.46194225549697876
  shortlist_from: -1.3096063137054443
  ood_acceptance: 0.95
  ood_below: 0.9056592583656311
  class_bias: 0.0
held_out:
  role: set-aside
  pool: 144
  digest: b20e164e7cceb3ad773acdc93226176e
backbone:
  architecture: onnx
  digest: 5787e6f6f8ee39da96906e0e92bf21fb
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
    error_rate: 0.5
    confidence: null
    coverage: 0.97
    per_class: false
    model: module:Sequential
    data: images
    predictions: null
    out: onnx
    kind: auto
    calibrators: []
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
  code: {}
  inputs: cc3df5dc0ed23f022eed45735755caca
  ood: {}
  left_out: 0
  summary:
  - The calibrated model uses temperature scaling, the simplest candidate within noise
    of the best, on images outside its fit.
  - On the 36 test images it has accuracy 88.89, ECE 3.43 and NLL 0.3307. A perfectly
    calibrated model would show an ECE of about 8.49 on so many.
  - Against the base model (ECE 14.92, NLL 0.3915), its NLL is within noise.
  - 'Promised with 95% confidence: on new images that are drawn like the calibration
    images, at most 50% of the answers are wrong.'
  - 'Promised on average: on new images that are drawn like the calibration images,
    the shortlist holds the true class for at least 97% of them.'
  - Of the test images, it answers 86.1% and errs on 12.9% of those. It rejects 13.9%
    as OOD. Shortlists of 1.08 classes on average cover 88.9%.
  choice: 'The choice, on 72 images by 5-fold cross-validation

    Candidate       Choice  NLL     Behind the best  Noise

    -------------------------------------------------------

    base                    0.3335  0.0710           0.0561

    temperature     chosen  0.2811  0.0185           0.0295

    vector-scaling          0.2625  0.0000           0.0000

    From the simplest down. The first whose distance behind the best is within noise
    (one-sided 95%) wins.'
classes:
- Coat
- Sandal
- Trouser
