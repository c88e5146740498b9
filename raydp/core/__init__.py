"""The values that pass between the parts of raydp. Nothing here imports torch, Ray, MLflow or NumPy."""
