"""What is trained: the `Workload` class, the built-in models and data, and loading a user's file."""
