"""From probabilities and features to verdicts: abstention and OOD."""
