"""What the equivalence contract and the fault tests, which both run on shm too, do not reach."""

import contextlib
import functools
import gc
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import raydp
from raydp.collectives import shared_memory
from raydp.collectives.protocol import COMBINE, CollectiveError
from raydp.collectives.rendezvous import Rendezvous
from raydp.collectives.shared_memory import CHUNK_BYTES, SPLIT_ABOVE_BYTES, SharedMemory
from tests.training.groups import Processes, on_replicas

SIZES = (0, 8, SPLIT_ABOVE_BYTES, SPLIT_ABOVE_BYTES + 8, CHUNK_BYTES - 8, CHUNK_BYTES, 3 * CHUNK_BYTES + 8)
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.uint8)


def any_calls_at_any_pace(collective, _):
    calls, delays = random.Random(0), random.Random(collective.rank)
    for _ in range(60):
        size, dtype, op = calls.choice(SIZES), calls.choice(DTYPES), calls.choice([*COMBINE, None])
        seeded = torch.Generator().manual_seed(calls.getrandbits(32))
        inputs = (torch.rand(collective.size, size // dtype.itemsize, generator=seeded) * 3).to(dtype)
        own = inputs[collective.rank].clone()
        time.sleep(delays.choice([0] * 9 + [0.02]))
        collective.allreduce(own, op) if op else collective.broadcast(own)
        assert torch.equal(own, functools.reduce(COMBINE[op], inputs) if op else inputs[0])
    mapped = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:raydp-group" in line]
    start, end = (int(address, 16) for address in mapped[0].split()[0].split("-"))
    assert len(mapped) == 1 and end - start < (2 * collective.size + 1) * CHUNK_BYTES


def holds_none(*_):
    gc.collect()
    assert "memfd:raydp-group" not in Path("/proc/self/maps").read_text()
    assert not any("memfd:raydp-group" in os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())


@pytest.mark.parametrize("size", [2, 3, pytest.param(8, marks=pytest.mark.slow)])
def test_exact_values_in_fixed_memory_that_is_given_back(pool, size):
    assert not (failures := on_replicas(pool, size, "shm", any_calls_at_any_pace)), failures[0]
    assert not (failures := on_replicas(pool, size, "gloo", holds_none)), failures[0]


def lose_a_rank_between_chunks(collective, _, lost, number):
    if collective.rank == lost:
        shared_memory._reduce = lambda *_: os.kill(os.getpid(), number)
    collective.allreduce(torch.ones(CHUNK_BYTES))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lost", "number", "message"), [(0, signal.SIGKILL, "rank 0 has left"), (2, signal.SIGSTOP, "rank 2 is 20 s late")]
)
def test_a_peer_lost_in_the_middle_of_a_call(lost, number, message):
    with contextlib.closing(Processes("cpu", "shm", [0] * 3, timeout=20)) as processes:
        failures = processes.call(lose_a_rank_between_chunks, lost, number, lost=lost)
    assert len(failures) == 2 and all(f"CollectiveError: {message}" in failure for failure in failures)


@pytest.mark.parametrize(
    ("table", "error", "message"),
    [("another-host", raydp.InputError, "one host"), (shared_memory._process_table(), CollectiveError, "has left")],
    ids=["elsewhere", "gone"],
)
def test_a_rank_that_cannot_see_the_first_ones_memory(tmp_path, table, error, message):
    store = dist.FileStore(f"{tmp_path}/raydp-group-shm", 2)
    store.set("path", f"{table} /proc/{os.getpid()}/fd/0")
    with pytest.raises(error, match=message):
        SharedMemory(
            Rendezvous(
                name="group",
                collective="shm",
                rank=1,
                size=2,
                own_address="127.0.0.1",
                store=str(tmp_path),
                timeout_seconds=5,
            )
        )


def test_auto_chooses_it_on_one_hosts_cpus_and_the_answer_says_so(sweep):
    result = sweep(sweep={"devices": [1, 2]})
    assert [trial.params["collective"] for trial in result.trials] == ["shm", "shm"]
    assert "over a network the efficiency would differ" in " ".join(result.answer)
    with pytest.raises(raydp.InputError, match="shm needs accelerator cpu"):
        sweep(collective="shm", accelerator="cuda")


def test_a_resumed_sweep_keeps_the_collective_that_it_began_with(sweep):
    (first,) = sweep(devices=2, collective="gloo").trials
    (again,) = sweep(devices=2, resume=True).trials
    assert (again.run_id, again.params["collective"]) == (first.run_id, "gloo")


def test_a_resumed_sweep_tells_what_auto_meant_from_the_other_values_of_an_axis(sweep):
    keys = {"devices": 2, "sweep": {"collective": ["auto", "gloo"]}}
    first, again = sweep(**keys), sweep(resume=True, **keys)
    assert len(first.trials) == 2 and again.trials == first.trials


def test_it_is_refused_across_nodes(monkeypatch):
    from raydp.cluster import inventory
    from raydp.core.resources import Node
    from raydp.core.settings import Settings
    from raydp.driver.resolver import fit_to_cluster

    monkeypatch.setattr(
        inventory, "live_nodes", lambda: [Node(id=name, host=name, resources={"CPU": 2}) for name in "ab"]
    )
    cluster = inventory.Inventory(inventory.AutoscalerLimits())
    assert fit_to_cluster(Settings(collective="shm", devices=2), cluster)[2] is None
    assert fit_to_cluster(Settings(devices=2), cluster)[0].collective == "gloo"
    for layout in ({"devices": 3}, {"devices": 2, "devices_per_node": 1}):
        assert "on one node" in fit_to_cluster(Settings(collective="shm", **layout), cluster)[2].problem
