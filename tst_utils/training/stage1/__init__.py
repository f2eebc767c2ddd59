"""Stage 1: a base classifier, trained on images."""
