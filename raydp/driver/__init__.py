"""Runs a sweep, with restarts, checkpoints and resuming. Start at `sweep.py`, and then read `loop.py`."""
