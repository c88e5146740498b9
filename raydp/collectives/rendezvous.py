"""Describes the process group that a replica is to join. The driver uses this module, so it imports no torch."""

from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """What one rank needs to join a process group.

    `name` is unique to the group, and prefixes its keys in the rendezvous store.
    """

    name: str
    collective: str
    rank: int
    size: int
    own_address: str
    store: str | tuple[str, int]  # a folder, or an address and a port
    timeout_seconds: float

    @property
    def timeout(self) -> timedelta:
        """The timeout in the form that torch.distributed takes."""
        return timedelta(seconds=self.timeout_seconds)
