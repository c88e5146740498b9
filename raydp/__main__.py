"""Runs the `raydp` command as `python -m raydp`."""

from raydp.cli import main

main()
