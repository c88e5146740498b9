"""Which network NCCL chose, and whether that was a fallback."""

import dataclasses
import os
import shutil
from pathlib import Path

import pytest

from raydp.cluster import nccl_network
from raydp.cluster.nccl_network import NcclLog, fast_adapter, network_in
from raydp.core.events import RanksPlaced, TrialFinished
from raydp.core.network import Network, network_of_group
from tests.support.adapters import add_adapter
from tests.support.helpers import until
from tests.support.scripted import ScriptedExecutor

# From NCCL 2.28.9 on an H100.
SOCKETS = """\
vm:279:279 [0] NCCL INFO NET/Plugin: Could not find: libnccl-net.so
vm:279:279 [0] NCCL INFO NET/Socket : Using [0]lo:127.0.0.1<0>
vm:279:279 [0] NCCL INFO Using network Socket
vm:279:279 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0
"""


def log(*lines):
    return "".join(f"host:1:2 [0] NCCL INFO {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("text", "name", "is_sockets"),
    [
        (SOCKETS, "Socket", True),
        (log("Using network IB"), "IB", False),
        (log("Using network IBext_v8 "), "IBext_v8", False),
        (log("NET/OFI Selected provider is efa, fabric is efa", "Using network Libfabric"), "Libfabric (efa)", False),
        (log("NET/OFI Selected Provider is tcp;ofi_rxm", "Using network AWS Libfabric"), "AWS Libfabric (tcp)", True),
        (log("NET/OFI Selected Provider is efa", "Using network Socket"), "Socket", True),
    ],
)
def test_the_name_in_a_log(text, name, is_sockets):
    assert (network_in(text), Network(name=name).is_sockets) == (name, is_sockets)


@pytest.mark.skipif("RAYDP_PUBLIC_LOGS" not in os.environ, reason="RAYDP_PUBLIC_LOGS is not set")
@pytest.mark.parametrize("name", ["old-allreduce-16xa100-efa-mpitag", "new-allreduce-2xt4-efa-mpitag"])
def test_published_logs_of_efa(name):
    assert (
        network_in(Path(os.environ["RAYDP_PUBLIC_LOGS"], f"nccl-tests/{name}.log").read_text()) == "AWS Libfabric (efa)"
    )


@pytest.mark.parametrize(
    ("adapter", "expected"),
    [
        (("efa", "Unspecified"), "EFA"),
        (("mlx5_core", "InfiniBand"), "InfiniBand"),
        (("mlx5_core", "InfiniBand", "1: DOWN"), None),
        (("mlx5_core", "Ethernet"), None),
    ],
)
def test_adapters(tmp_path, monkeypatch, adapter, expected):
    monkeypatch.setattr(nccl_network, "ADAPTERS", tmp_path)
    assert fast_adapter() is None
    add_adapter(tmp_path, "card", *adapter)
    assert fast_adapter() == expected


def test_a_log_that_the_user_has_asked_for_is_left_alone(tmp_path, capsys):
    for environment in ({"NCCL_DEBUG": "info"}, {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": "mine"}):
        theirs = NcclLog(tmp_path, "log", environment)
        assert (theirs.variables, theirs.network()) == ({}, None)
    ours = NcclLog(tmp_path, "log", {"NCCL_DEBUG": "WARN"})
    Path(ours.variables["NCCL_DEBUG_FILE"].replace("%p", "7")).write_text(
        f"{SOCKETS}vm:1:1 [0] x.cc:1 NCCL WARN late\n"
    )
    assert ours.network().name == "Socket"
    ours.relay_warnings()
    assert until(lambda: capsys.readouterr().out, 60) == "vm:1:1 [0] x.cc:1 NCCL WARN late\n"
    shutil.rmtree(tmp_path)


def test_only_sockets_between_fast_nodes_that_no_one_asked_for_are_a_fallback():
    sockets = network_of_group([Network(name="Socket"), None, Network(name="Socket", adapter="EFA")])
    assert sockets.is_fallback("ab", {})
    assert not sockets.is_fallback("aa", {}) and not sockets.is_fallback("ab", {"NCCL_NET": "Socket"})
    assert not Network(name="Socket").is_fallback("ab", {})
    assert not Network(name="IB", adapter="InfiniBand").is_fallback("ab", {})


def test_the_trial_the_answer_and_a_later_report_say_so(sweep, client, run_command):
    class OnTwoNodes(ScriptedExecutor):
        def run(self, spec, checkpoint):
            for event in super().run(spec, checkpoint):
                if isinstance(event, RanksPlaced):
                    ranks = (dataclasses.replace(rank, node_id=str(n)) for n, rank in enumerate(event.ranks))
                    event = RanksPlaced(ranks=tuple(ranks))
                if isinstance(event, TrialFinished) and spec.settings.devices > 1:
                    event = dataclasses.replace(event, network=Network(name="Socket", adapter="InfiniBand"))
                yield event

    result = sweep(executor=OnTwoNodes, sweep={"devices": [1, 2]})
    assert ["socket_fallback" in trial.caveats for trial in result.trials] == [False, True]
    assert [client.get_run(each.run_id).data.tags.get("nccl_network") for each in result.trials] == [None, "Socket"]
    assert "NCCL fell back to sockets" in " ".join(result.answer)
    assert "NCCL's network between nodes: Socket." in run_command("report", result.sweep_id)
