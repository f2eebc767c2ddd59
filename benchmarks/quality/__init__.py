"""`make quality`: every calibrator beside the others and probmetrics, on the same splits."""
