"""Measures a user's script from inside its process. It imports only torch and the standard library.

`startup/sitecustomize.py` loads this package under another name, so its modules import each other relatively.
"""
