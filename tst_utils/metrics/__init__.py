"""Figures for predictions. Everything is summed in float64, and leading dimensions are seeds."""
