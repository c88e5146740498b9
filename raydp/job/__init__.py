"""The job file: reading it, overriding it, checking it, and expanding it into trials."""
