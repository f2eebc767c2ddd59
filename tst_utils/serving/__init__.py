"""A calibrated model that stands alone: predicting with it, storing it and exporting it."""
