"""Holds every use of `ray._private`. Ray may change these names in any release, so a test checks that they exist."""

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

from ray._private import node, ray_constants
from ray._private.state import available_resources_per_node
from ray._private.utils import estimate_available_memory

__all__ = ["available_resources_per_node", "estimate_available_memory", "loopback_only"]


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Makes a Ray head that this process starts inside the block talk to nothing but loopback.

    Ray's API server asks the cloud metadata addresses where it runs, even with usage stats and the dashboard
    off, and no setting stops that. Nothing here needs that server, so it is not started.
    """
    variable = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    before, os.environ[variable] = os.environ.get(variable), "0"  # mock.patch.dict would undo others' changes too
    try:
        with (
            mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        ):
            yield
    finally:
        del os.environ[variable]
        os.environ.update({} if before is None else {variable: before})
