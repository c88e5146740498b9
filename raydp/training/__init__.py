"""Trains one replica in plain PyTorch. `trainer.py` has the step, and `loop.py` has what surrounds it."""
