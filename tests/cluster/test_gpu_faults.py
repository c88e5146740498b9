"""How faults that only CUDA and NCCL have are reported. Their errors are raised here by stand-ins."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from raydp.cluster.launch import environment
from raydp.cluster.messages import ReplicaConfig
from raydp.cluster.replica import Replica
from raydp.cluster.replica_group import GroupError
from raydp.collectives.distributed import Distributed
from raydp.core.resources import ResourceRequest
from tests.support.models.toy import abort_as_torch_does
from tests.support.nodes import Nodes

NCCL_FAILED = (
    "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error (run with NCCL_DEBUG=INFO for details)\n"
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
)


def reported(error):
    def wait():
        raise error

    work = types.SimpleNamespace(wait=wait, is_completed=lambda: True)
    group = Distributed(types.SimpleNamespace(rank=lambda: 0, size=lambda: 2, allreduce=lambda *_: work))
    with pytest.raises(RuntimeError) as raised:
        group.allreduce(torch.zeros(1))
    return Replica.as_error(raised.value)


@pytest.mark.parametrize("last_line", ["Cuda failure 2 'out of memory'", "Failed to CUDA calloc async 608 bytes"])
def test_nccl_running_out_of_memory_is_named(last_line):
    error = reported(dist.DistBackendError(NCCL_FAILED + last_line))
    assert (error.cause, error.text) == ("memory", last_line)


def test_a_failed_kernel_is_the_workloads_fault_and_a_closed_connection_a_peers():
    error = reported(torch.AcceleratorError("CUDA error: device-side assert triggered"))
    assert error.cause == "workload" and "device-side assert" in error.text
    assert reported(dist.DistBackendError("NCCL error: remote process exited")).cause == "peer"


@pytest.mark.parametrize(
    ("thrown", "cause", "words"),
    [
        ("CUDA error: device-side assert triggered", "workload", "device-side assert triggered. That ended"),
        pytest.param("CUDA error: uncorrectable ECC error encountered", "lost", "died", marks=pytest.mark.slow),
    ],
)
def test_a_replica_that_a_failed_kernel_aborts_is_not_taken_for_a_lost_one(pool, thrown, cause, words):
    with pool.group(ResourceRequest(devices=1), 120) as group:
        group.replicas[0].config = dataclasses.replace(group.replicas[0].config, accelerator="cuda")
        with pytest.raises(GroupError, match=words) as raised:
            group.call(lambda _: abort_as_torch_does(thrown))
    assert raised.value.cause == cause


@pytest.mark.slow
def test_a_replica_that_dies_after_its_error_is_not_taken_for_a_lost_one(pool):
    def fails_and_then_dies(replica):
        replica.device.release_memory = lambda: (time.sleep(1), os._exit(1))
        raise ValueError("the real cause")

    with pool.group(ResourceRequest(devices=1), 120) as group, pytest.raises(GroupError, match="real cause") as raised:
        group.call(fails_and_then_dies)
    assert raised.value.cause == "workload" and not group.replicas[0].usable


def test_a_replica_gives_up_its_memory_before_it_can_be_asked_to_join_a_group(pool):
    def fails_while_watched(replica):
        replica.releases = []
        replica.device.release_memory = lambda: replica.releases.append(None)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def releases(replica):
        del replica.device.release_memory
        return len(replica.releases)

    with pool.group(ResourceRequest(devices=1), 120) as group:
        with pytest.raises(Exception, match="out of memory"):
            group.call(fails_while_watched)
        assert group.call(releases) == [1]


def test_the_installed_torch_reads_the_variables_that_keep_nccls_watchdog_from_ending_a_replica():
    variables = environment(ReplicaConfig(accelerator="cuda", threads=1))
    header = (Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp").read_text()
    for name in ("TORCH_NCCL_RETHROW_CUDA_ERRORS", "TORCH_NCCL_DUMP_ON_TIMEOUT"):
        assert variables[name] == "0" and f'"{name}"' in header


@pytest.mark.slow
def test_a_node_that_is_gone_shows_no_failed_kernel():
    code = (
        "import ray, sys; from raydp.cluster.post_mortem import fatal_kernel_error; ray.init(sys.argv[1]); "
        "print('found', fatal_kernel_error(sys.argv[2], 'any'))"
    )
    with contextlib.closing(Nodes(1)) as nodes:
        nodes.kill(lost := nodes.ids[0])
        assert "found None" in subprocess.check_output([sys.executable, "-c", code, nodes.address, lost], text=True)
