"""From probabilities and features to decisions: abstention, shortlists, OOD and drift."""
