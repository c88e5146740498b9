"""Readers for other tools' logs. They stream, and recognise a format by its content."""
