"""Computes speed, scaling and the recommendation from records. Nothing here trains a model or reads a file."""
