format: tst calibrated model
format_version: 2
method: temperature
thresholds:
  error_rate: 0.2
  abstain_below: 0.5342890620231628
  ood_acceptance: null
  ood_below: null
predictions:
  kind: logits
  columns: 3
calibrator:
  kind: temperature
choice: 'The choice, on 600 images by 5-fold cross-validation

  Candidate    Choice  NLL     Behind the best  Noise

  ----------------------------------------------------

  temperature  chosen  0.6093  0.0000           0.0000

  From the simplest down. The first whose distance behind the best is within noise
  (one-sided 95%) wins.'
origin: {}
classes:
- cat
- dog
- gnu
