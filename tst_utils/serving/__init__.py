"""A calibrated model that stands alone: building it, storing it, predicting with it and exporting it."""
