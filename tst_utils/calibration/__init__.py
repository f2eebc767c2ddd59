"""`tst calibrate`: from a model and images to a calibrated model and the evidence."""
