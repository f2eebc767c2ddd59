"""Maps from a model's logits or features to better probabilities, fitted on images that it has not learnt from."""
