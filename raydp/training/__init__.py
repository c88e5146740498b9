"""One replica, in plain PyTorch. Start at `trainer.py` for the step, and `loop.py` for what surrounds it."""
