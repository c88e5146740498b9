"""Prepares the replicas that pytest's own process starts, which outnumber the cores."""

from raydp.collectives import waiting


def spin_briefly():
    """A rank that spins takes the core that its peer needs. Each wait still spins first, and then sleeps."""
    waiting.SPIN_SECONDS = 0.0002
