"""Reads a job file, applies overrides to it, checks it, and expands it into trials."""
