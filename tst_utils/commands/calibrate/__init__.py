"""`tst calibrate`, from a model with images or from predictions."""
