"""Classifiers whose features can be frozen."""
