"""Evaluation: every model of a run on the test set, under shift, and as an OOD detector."""
