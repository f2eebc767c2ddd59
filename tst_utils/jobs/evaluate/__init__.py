"""`evaluate.py`: every model of a run, with its report."""
