# For a grid from the command line, such as --set 'base.loss=[ce, idea.py:brier]'.
title: Three seeds of the quick recipe
bases:
  ce: {recipe: quick, seeds: 1-3}
heads:
  - {method: [tst, vtst], views: 8}
seeds: 0
evaluation: {mc_samples: [10]}
