format: tst calibrated model
format_version: 5
method: matrix-scaling
thresholds:
  error_rate: 0.3
  confidence: 0.95
  coverage: null
  per_class: false
  guaranteed: true
  abstain_below: 2.0
  shortlist_from: 0.0
  ood_acceptance: null
  ood_below: null
  class_bias: 0.0
held_out:
  role: set-aside
  pool: 200
  knows_shift: false
  digest: 60278740f0239302bdb4272a8c3164cb
predictions:
  kind: logits
  columns: 3
calibrator:
  kind: matrix-scaling
choice: 'The choice, on calibration images outside each fit

  Candidate       Choice  Images  NLL     Rival           Gain     Noise

  -----------------------------------------------------------------------

  matrix-scaling  chosen  100     0.6657  matrix-scaling  +0.0000  0.0000

  To replace its rival, a candidate must gain more NLL than noise could (one-sided
  95%). The best such wins.

  A temperature alone needs no such proof, unless its gain is a trifle.'
origin: {}
classes:
- '0'
- '1'
- '2'
