"""From probabilities and features to verdicts: abstention, shortlists, OOD and drift."""
