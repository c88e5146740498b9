"""Turns records into what people read: progress, tables, plots and the answer."""
