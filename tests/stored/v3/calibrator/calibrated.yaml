format: tst calibrated model
format_version: 3
method: temperature
thresholds:
  error_rate: 0.2
  confidence: 0.95
  coverage: 0.9
  per_class: true
  guaranteed: false
  abstain_below:
  - 0.47418975830078125
  - 0.5981082916259766
  - 0.6759782433509827
  shortlist_from:
  - -1.0310262441635132
  - -1.982740044593811
  - -2.1910061836242676
  ood_acceptance: null
  ood_below: null
  class_bias:
  - 0.6729662980773102
  - -0.30957082744635683
  - -0.36339547063095345
held_out:
  role: resampled
  pool: 1200
  digest: deb12d885d3d767c04ff95a873ef63a3
predictions:
  kind: logits
  columns: 3
calibrator:
  kind: temperature
choice: 'The choice, on 600 images by 5-fold cross-validation

  Candidate       Choice  NLL     Behind the best  Noise

  -------------------------------------------------------

  base                    0.9423  0.3545           0.0923

  temperature     chosen  0.5877  0.0000           0.0000

  vector-scaling          0.5888  0.0011           0.0050

  From the simplest down. The first whose distance behind the best is within noise
  (one-sided 95%) wins.'
origin: {}
classes:
- cat
- dog
- gnu
