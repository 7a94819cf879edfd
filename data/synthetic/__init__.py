"""Synthetic data for the built-in demos. None of it is real."""
