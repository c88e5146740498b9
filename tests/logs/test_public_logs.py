"""Real logs, as people published them. They are not part of this project: RAYDP_PUBLIC_LOGS names their folder."""

import json
import os
import re
import statistics
from pathlib import Path

import pytest

from raydp.logs.reading import read_log
from tests.support.helpers import cli

FOLDER = Path(os.environ.get("RAYDP_PUBLIC_LOGS", ""))
pytestmark = pytest.mark.skipif("RAYDP_PUBLIC_LOGS" not in os.environ, reason="RAYDP_PUBLIC_LOGS is not set")


def runs(name):
    return read_log(FOLDER / f"{name}.log")[0]


def compare(*words, status=0):
    done = cli("compare", *words, "--json", cwd=FOLDER)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("name", "operation", "ranks", "nodes", "rows", "peak"),
    [
        ("old-allreduce-8xa100-na", "all_reduce", 8, 1, 34, 235.26),
        ("old-allgather-8xa100-no-redop", "all_gather", 8, 1, 34, 223.39),
        ("old-broadcast-8xa100-root", "broadcast", 8, 1, 34, 232.81),
        ("old-reducescatter-8xa100", "reduce_scatter", 8, 1, 34, 231.52),
        ("old-allreduce-16xa100-efa-mpitag", "all_reduce", 16, 2, 30, 43.81),
        ("new-allreduce-2xt4-efa-mpitag", "all_reduce", 2, 2, 31, 3.15),
        ("new-allreduce-32xa100-tcp", "all_reduce", 32, 8, 29, 7.47),
        ("new-allreduce-1024xa100-slingshot", "all_reduce", 1024, 256, 29, 30.91),
        ("new-alltoall-8xa100-inplace-na", "alltoall", 8, 2, 29, 9.36),
    ],
)
def test_nccl_tests(name, operation, ranks, nodes, rows, peak):
    (run,) = runs(f"nccl-tests/{name}")
    assert (run.operation, run.ranks, int(run.facts["nodes"]), len(run.rows)) == (operation, ranks, nodes, rows)
    assert (run.metrics["peak_busbw"], run.failure) == (peak, None)


def test_pasted_tables_give_latency_and_no_bandwidth():
    together = runs("nccl-tests/p3dn-all-pasted")
    apart = [
        run
        for name in ("16node-ethernet", "32node-efa", "32node-ethernet", "1node-efa", "1node-ethernet")
        for run in runs(f"nccl-tests/p3dn-{name}-pasted")
    ]
    assert [run.rows for run in together] == [run.rows for run in apart]
    assert [run.rows[0].out_of_place.time_us for run in apart] == [118.3, 2460.5, 1790.6, 13.84, 13.88]
    assert all(run.ranks is None and run.metrics.keys() == {"latency_us"} for run in together + apart)
    ethernet, efa = compare(*(f"nccl-tests/p3dn-32node-{name}-pasted.log" for name in ("ethernet", "efa")))[
        "allreduce"
    ]["curves"]
    assert ethernet["latency_us"] < efa["latency_us"] and "peak_busbw" not in ethernet | efa


def test_xla():
    pair = [*runs("xla/resnet50-tpu-before"), *runs("xla/resnet50-tpu-after")]
    assert [run.metrics for run in runs("xla/resnet50-tpu-both")] == [run.metrics for run in pair]
    for run, median, overall, wall in zip(pair, (1771.1, 1770.7), (1027.77, 1044.80), (308, 304), strict=True):
        assert (run.ranks, run.metrics["global_rate_per_device"], run.metrics["wall_seconds"]) == (4, overall, wall)
        assert statistics.median(rate / 4 for step, rate in run.rates.items() if step >= 200) == pytest.approx(
            median, abs=0.1
        )
        assert run.metrics["samples_per_sec"] == pytest.approx(4 * median, rel=0.003)
    assert pair[0].losses == pair[1].losses
    (warming,), (gaps,), (old,) = (
        runs(f"xla/{name}")
        for name in ("resnet50-1gpu-warmup", "resnet50-2x2-v100-test-lines", "old-bracket-8core-2020")
    )
    assert (warming.ranks, warming.rates[0], warming.rates[120]) == (1, 2.82, 388.35)
    assert (list(gaps.losses), gaps.metrics["train_seconds"]) == ([0, 1800, 2200], 940)
    assert old.ranks == 8 and old.losses[100] == pytest.approx(2.80453)
    assert "samples_per_sec" not in warming.metrics | old.metrics


def test_wav2letter():
    (glu,), (tutorial,), (reports,) = (
        runs(f"wav2letter/{name}")
        for name in ("conv-glu-pasted", "tutorial-2018-glog-ler", "reportiters-same-epoch-ter")
    )
    assert (len(glu.losses), glu.curves["epoch_seconds"][1]) == (2, 11_003)
    assert [glu.curves[name][1] for name in ("bch(ms)", "fwd(ms)", "crit-fwd(ms)")] == [1251.95, 663.27, 30.43]
    assert tutorial.curves["epoch_seconds"] == {1: 265, 2: 262}
    assert len(reports.losses) == 3 and "sec_per_epoch" not in reports.metrics


def test_the_upgrade_changed_nothing_and_three_percent_would_show(tmp_path):
    result = compare("xla/resnet50-tpu-before.log", "xla/resnet50-tpu-after.log")
    assert (result["loss"]["verdict"], result["speed"]["verdict"], round(result["speed"]["ratio"], 2)) == (
        "match",
        "same",
        1,
    )
    assert compare("xla/resnet50-tpu-both.log")["speed"] == result["speed"]
    text = (FOLDER / "xla/resnet50-tpu-after.log").read_text()
    (tmp_path / "cut").write_text(re.sub(r"Rate=([\d.]+)", lambda found: f"Rate={0.97 * float(found[1]):.2f}", text))
    assert compare("xla/resnet50-tpu-before.log", tmp_path / "cut", status=1)["speed"]["verdict"] == "slower"


@pytest.mark.parametrize("files", [("loss/gpu.log", "loss/tpu.log"), ("loss/gpu-tpu-pasted.log",)])
def test_the_gpu_and_the_tpu_match(files):
    loss = compare(*files)["loss"]
    assert (loss["verdict"], loss["steps"], loss["max_step"]) == ("match", 115, 4900)
    assert (f"{loss['max_rel_diff']:.2e}", f"{loss['median_rel_diff']:.2e}") == ("2.39e-03", "2.85e-04")
