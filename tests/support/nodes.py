"""A Ray cluster of several nodes on loopback, run by a process of its own so that the caller's Ray is untouched."""

import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path


def as_its_own_host():
    """Returns variables that make NCCL use sockets, and accept a rank on a GPU that another rank has too."""
    return {"NCCL_HOSTID": uuid.uuid4().hex, "NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket"}


class Nodes:
    """A head with no CPUs, and `count` workers with `cpus` each. With `gpus=1`, all offer this machine's first GPU."""

    def __init__(self, count, cpus=1, gpus=0):
        words = [sys.executable, "-m", "tests.support.nodes"]
        self._process = subprocess.Popen(
            words, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.pid = self._process.pid
        self.address = self._ask("address")
        self.ids = []
        for _ in range(count):
            self.add(cpus, gpus)

    def add(self, cpus=1, gpus=0):
        self.ids.append(self._ask(f"add {cpus} {gpus}"))

    def kill(self, node_id):
        self._ask(node_id)
        self.ids.remove(node_id)

    def close(self):
        self._process.communicate()

    def _ask(self, line):
        print(line, file=self._process.stdin, flush=True)
        return next(answer for answer in self._process.stdout if answer.startswith("= "))[2:].strip()


def serve():
    from raydp.core.offline import stop_calls_home

    stop_calls_home()
    from ray.cluster_utils import Cluster

    from raydp.cluster.connection import PRIVATE_RAY_CONFIG
    from raydp.cluster.ray_private import lean_nodes, loopback_only

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the end of stdin is what ends this
    with loopback_only(), lean_nodes():
        small = {"object_store_memory": 200 * 2**20}
        head = {"num_cpus": 0, "num_gpus": 0, "_system_config": dict(PRIVATE_RAY_CONFIG), **small}
        cluster, nodes = Cluster(initialize_head=True, head_node_args=head), {}
        for line in map(str.strip, sys.stdin):
            answer = cluster.address
            if line.startswith("add "):
                cpus, gpus = map(int, line.split()[1:])
                os.environ.update(as_its_own_host() if gpus else {})
                node = cluster.add_node(num_cpus=cpus, num_gpus=gpus, **small)
                nodes[answer := node.node_id] = node
            elif line in nodes:
                cluster.remove_node(nodes.pop(line), allow_graceful=False)
            print("=", answer, flush=True)
        cluster.shutdown()


if __name__ == "__main__":
    serve()
