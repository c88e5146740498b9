"""Prepares the workers of the tests' shared Ray, which has more replicas than cores."""

from raydp.collectives import waiting


def spin_briefly():
    """A rank that spins takes the core that its peer needs. Each wait still spins first, and then sleeps."""
    waiting.SPIN_SECONDS = 0.0002
