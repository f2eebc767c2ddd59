"""`tst score`: metrics for predictions from any framework."""
