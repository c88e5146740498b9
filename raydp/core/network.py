"""The network that NCCL chose for a group, and when that is a fallback."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

FALLBACK_ADVICE = (
    "NCCL fell back to TCP sockets on nodes that have EFA or InfiniBand, so scaling across nodes looks worse than it "
    "can be. Check NCCL_NET, NCCL_IB_DISABLE and the plugin's folder in LD_LIBRARY_PATH on the nodes. "
    "env.NCCL_DEBUG=INFO shows NCCL's reasons."
)


@dataclass(frozen=True, kw_only=True)
class Network:
    """What NCCL uses between nodes."""

    name: str  # NCCL's own, such as `Socket`, `IB` or `Libfabric (efa)`
    adapter: str | None = None  # `EFA` or `InfiniBand`, if a node has one

    @property
    def is_sockets(self) -> bool:
        """Whether it is plain TCP."""
        return bool(re.fullmatch(r"Socket|.* \((tcp|sockets)\)", self.name))

    def is_fallback(self, node_ids: Sequence[str], env: Mapping[str, str]) -> bool:
        """Returns whether ranks on those nodes missed a faster network, without a job's `env` asking for that."""
        is_asked_for = env.get("NCCL_NET", "").lower() == "socket" or env.get("NCCL_IB_DISABLE") == "1"
        return bool(self.is_sockets and self.adapter and len(set(node_ids)) > 1 and not is_asked_for)


def network_of_group(of_ranks: Iterable[Network | None]) -> Network | None:
    """Returns the network to record for ranks that have each reported theirs, which is the worst of them."""
    return max(filter(None, of_ranks), key=lambda each: (each.is_sockets, bool(each.adapter)), default=None)
