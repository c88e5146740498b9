"""How the driver tells a replica which group to join. It needs no torch."""

from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """One rank's invitation. A `name` serves one group, so no group sees another's keys in the store."""

    name: str
    collective: str
    rank: int
    size: int
    own_address: str
    store: str | tuple[str, int]  # a folder, or an address and a port
    timeout_seconds: float

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=self.timeout_seconds)
