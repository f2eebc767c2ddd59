"""`tst check`: a shipped model on new images or new predictions."""
