"""Maps from features to logits, fitted on data that the backbone has not learnt from."""
