format: tst calibrated model
format_version: 6
method: matrix-scaling
thresholds:
  error_rate: 0.3
  confidence: 0.95
  coverage: null
  per_class: false
  guaranteed: true
  abstain_below: 0.43018171191215515
  shortlist_from: 0.0
  ood_acceptance: null
  ood_below: null
  class_bias: 0.0
held_out:
  role: set-aside
  pool: 522
  knows_shift: false
  digest: 0d52c2dd1af024cab10306769d1a55cf
predictions:
  kind: probs
  columns: 4
  floor: 0.00049
  like_probabilities: false
  reading:
    score_columns: []
    label_column: null
    group_column: null
    headers:
    - p0
    - p1
    - p2
    - p3
    kind_of: null
calibrator:
  kind: matrix-scaling
choice: 'The choice, on calibration images outside each fit

  Candidate             Choice  Images  NLL     Rival        Gain     Noise

  --------------------------------------------------------------------------

  base                          261     1.0966  temperature  -0.2380  0.0899

  temperature                   261     0.8585  temperature  +0.0000  0.0000

  vector-scaling                261     0.7467  temperature  +0.1118  0.0421

  matrix-scaling        chosen  261     0.7310  temperature  +0.1276  0.0438

  matrix-scaling-loose          261     0.7381  temperature  +0.1205  0.0500

  To replace its rival, a candidate must gain more NLL than noise could (one-sided
  95%). The best such wins.

  A temperature alone needs no such proof, unless its gain is a trifle.'
origin: {}
classes:
- '3'
- '2'
- '1'
- '0'
