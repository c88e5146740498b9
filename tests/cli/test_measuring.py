"""`raydp allreduce`, `import` and `compare`."""

import json
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

from raydp.analysis.bandwidth import fit_curve
from raydp.collectives.benchmark import measure
from raydp.collectives.request import TYPES, BenchmarkRequest
from raydp.core.comparable import CollectiveResult, CollectiveTiming, ComparableRun
from raydp.logs.reading import read_log
from tests.support import log_samples as samples
from tests.support.helpers import history
from tests.training.groups import on_replicas


def test_allreduce_prints_a_table_that_our_reader_reads(run_command, warm, client, tmp_path):
    (tmp_path / "table").write_text(
        run_command("allreduce", "-b", 8, "-e", "4M", "-f", 8, "-n", 3, "-g", 1, "--devices", "2,3,99")
    )
    two, three = read_log(tmp_path / "table")[0]
    assert (two.ranks, three.ranks, three.operation) == (2, 3, "all_reduce")
    assert [row.bytes for row in three.rows] == [8 * 8**n for n in range(7)]
    last = three.rows[-1].out_of_place
    assert (last.algbw, last.busbw, last.wrong) == pytest.approx(
        (2**21 / last.time_us / 1000, last.algbw * 4 / 3, 0), abs=2e-4
    )
    result = run_command("allreduce", "-b", "1K", "-e", "3K", "-i", "1K", "-d", "half", "-o", "max", "--json")
    assert result["ranks"] == 2 and [(row["bytes"], row["in_place"]["wrong"]) for row in result["rows"]] == [
        (n * 1024, 0) for n in (1, 2, 3)
    ]
    assert (
        list(history(client, result["run_id"], "time_us")) == [1024, 2048, 3072] and "latency_us" in result["metrics"]
    )
    assert "curve.png" in [file.path for file in client.list_artifacts(result["run_id"])]


def test_sizes_beyond_memory_are_skipped(run_command, warm):
    table = run_command("allreduce", "-b", 8, "-e", "9000G", "-f", 2**40, "-n", 1)
    assert f"{2**43} bytes and above are skipped" in table and "0 OK" in table


def wrong_values(collective, device, type, op):
    steps = measure(collective, device.target, device.synchronize, BenchmarkRequest((), 1, 0, 1, type, op), 800)
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value.out_of_place.wrong, end.value.in_place.wrong


def every_type_and_op(collective, device):
    for type in TYPES:
        for op in ("sum", "prod", "max", "min", "avg"):
            assert wrong_values(collective, device, type, op) == (0, 0), (type, op)
    real = collective.allreduce
    with mock.patch.object(
        collective,
        "allreduce",
        lambda tensor, *op: real(tensor) if tensor.dtype == torch.float64 or len(tensor) == 1 else None,
    ):
        assert min(wrong_values(collective, device, "float", "sum")) == 200 * collective.size


@pytest.mark.parametrize("size", [2, 3])
def test_values_are_really_checked(pool, size):
    assert not (failures := on_replicas(pool, size, "gloo", every_type_and_op)), failures[0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-g 8", "--devices 8"),
        ("-e lots", "not a size"),
        ("-b 1G -e 8", "no size"),
        ("-d flaot", "Did you mean float"),
        ("--env A", "NAME=VALUE"),
        ("--devices two", "--devices: 'two'"),
    ],
)
def test_bad_flags(run_command, words, message):
    assert message in run_command("allreduce", *words.split(), status=2)


def test_import_and_compare_with_the_stored_run(run_command, client, tmp_path):
    for name, text in {
        "a": samples.xla([100] * 30),
        "w": samples.wav2letter(1, 2),
        "n": samples.nccl(),
        "empty": "\n",
    }.items():
        (tmp_path / name).write_text(text)
    assert "nothing to read" in run_command("import", "a", "empty", "--name", "none", status=2)
    assert client.get_experiment_by_name("none") is None
    xla, speech, nccl = run_command("import", "a", "w", "n", "--json")["runs"]
    assert (xla["kind"], xla["ranks"], nccl["metrics"]["peak_busbw"]) == ("torch_xla", 2, 15)
    assert len(history(client, xla["run_id"])) == 30 and history(client, speech["run_id"], "sec_per_epoch") == {0: 3630}
    result = run_command("compare", xla["run_id"], "a", "--json", "--plot", "loss.png")
    assert (result["loss"]["verdict"], result["speed"]["verdict"]) == ("match", "same") and (
        tmp_path / "loss.png"
    ).stat().st_size
    (tmp_path / "n").write_text(samples.nccl().replace("0 OK", "1 FAILED"))
    assert client.get_run(run_command("import", "n", "--json", status=1)["runs"][0]["run_id"]).info.status == "FAILED"


def test_curves_cross_and_plot_together(run_command, tmp_path):
    (tmp_path / "$a|<b>").write_text(samples.nccl(latency=10, algbw=1))
    (tmp_path / "b").write_text(samples.nccl(latency=100, algbw=10, ranks=8, factor=1.75))
    result = run_command("compare", "$a|<b>", "b", "--json")
    assert result["allreduce"]["crossover_bytes"] == 2**18 and result["differences"]["ranks"] == ["4", "8"]
    assert r"&#36;a\|&#60;b\>" in run_command("compare", "$a|<b>", "b", "b", "--markdown", "--plot", "c.svg")
    (tmp_path / "b").write_text(samples.nccl(factor=0.75))
    assert "different collectives" in run_command("compare", "$a|<b>", "b", status=2)


def test_files_need_no_ray_torch_or_store(tmp_path):
    (tmp_path / "both").write_text(samples.xla([100] * 30) + samples.xla([90] * 30))
    script = "import sys, raydp.cli\nassert raydp.cli.app(['compare', 'both'], standalone_mode=False) == 1\n"
    script += "assert not {'torch', 'ray', 'mlflow', 'matplotlib'} & sys.modules.keys()"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert "slower" in done.stdout and "leaves out the noise between runs" in done.stdout


@pytest.mark.slow
def test_sweeps_are_paired_by_settings(run_command, sweep):
    axes = {"epochs": 2, "sweep": {"devices": [1, 2], "seed": [0, 1, 2]}}
    before, after = (sweep(args={"slow_loss": delay}, **axes) for delay in (0.01, 0.05))
    result = run_command("compare", before.sweep_id, after.sweep_id, "--json", status=1)
    assert (result["loss"]["max_rel_diff"], result["speed"]["verdict"], result["speed"]["repeats"]) == (
        0,
        "slower",
        [3, 3],
    )
    assert result["speed"]["moved"][0] == "loss" and result["differences"] == {"args.slow_loss": ["0.01", "0.05"]}
    other = sweep(lr=0.5, epochs=2).trials[0].run_id
    assert run_command("compare", before.trials[0].run_id, other, "--json", status=1)["loss"]["verdict"] == "differ"
    broken = sweep(args={"fault": "raise"}).sweep_id
    assert "B FAILED" in run_command("compare", other, broken, status=1)
    assert "There is no run" in run_command("compare", other, "0" * 32, status=2)


def test_import_prints_a_link_to_just_its_own_runs(run_command, client, tmp_path):
    (tmp_path / "a.log").write_text(samples.nccl())
    (tmp_path / "b.log").write_text(samples.xla([100] * 20))
    alone = run_command("import", "a.log", "--name", "linked")
    experiment = client.get_experiment_by_name("linked").experiment_id
    assert f"#/experiments/{experiment}/runs/{re.search(r'Run ([0-9a-f]{32})', alone)[1]}?" in alone

    both = run_command("import", "a.log", "b.log", "--name", "linked")
    key = re.search(rf"#/experiments/{experiment}/runs\?.*viewStateShareKey=(\w+)", both)[1]
    view = json.loads(client.get_experiment(experiment).tags[f"mlflow.sharedViewState.{key}"])
    listed = {run.info.run_id for run in client.search_runs([experiment], view["searchFilter"])}
    assert listed == set(re.findall(r"Run ([0-9a-f]{32})", both)) and len(listed) == 2


def with_a_rank_that_leaves_the_barrier_late(collective, device):
    """The clock is the number of the latest tick that a rank has seen. An allreduce takes one, and the delay 1,000."""
    from raydp.collectives import benchmark

    now, real = torch.zeros(1), collective.allreduce

    def allreduce(tensor, op="sum"):
        real(tensor, op)
        real(now.add_(1), "max")

    with (
        mock.patch.object(benchmark, "barrier", lambda _: now.add_(1000 * collective.rank)),
        mock.patch.object(benchmark, "time", mock.Mock(perf_counter=now.item)),
        mock.patch.object(collective, "allreduce", allreduce),
        pytest.raises(StopIteration) as end,
    ):
        steps = measure(collective, device.target, device.synchronize, BenchmarkRequest((), checks=0), 8)
        while True:
            next(steps)
    assert end.value.value.in_place.time_us == 1e6


def test_the_skew_of_the_barrier_is_no_part_of_an_allreduces_time(pool):
    assert not (failures := on_replicas(pool, 2, "gloo", with_a_rank_that_leaves_the_barrier_late)), failures[0]


@pytest.mark.parametrize(("kind", "latency"), [("raydp", 10), ("nccl-tests", 15)])
def test_the_latency_leaves_out_raydps_own_copy(kind, latency):
    times = {
        name: CollectiveTiming(time_us=time, algbw=0, busbw=0, wrong=0)
        for name, time in (("out_of_place", 15), ("in_place", 10))
    }
    row = CollectiveResult(bytes=8, count=2, type="float", redop="sum", **times)
    assert fit_curve(ComparableRun(name="", kind=kind, rows=(row,))) == {"latency_us": latency}
