"""Readers for other tools' logs. They read a line at a time, and recognise a format by its content."""
