"""`plan: auto`. `method.py` decides what to run next, and `planner.py` fits that into the budget."""
