"""Planners, which choose the trials of a sweep."""
