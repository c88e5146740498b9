import dataclasses

import pytest

from raydp.analysis.estimate import Estimator
from raydp.analysis.network import Network
from raydp.analysis.prediction import from_throughputs
from raydp.analysis.step_model import Scenario
from raydp.analysis.sweep_prediction import from_sweep
from raydp.core.comparable import CollectiveResult, CollectiveTiming, ComparableRun
from raydp.core.errors import InputError
from raydp.logs.throughputs import read_throughputs
from tests.support.records import findings, trial

# ResNet-50 on nodes of eight V100s, from Oneflow-Inc/DLPerf.
PUBLISHED = {1: 367.29, 4: 1449.48, 8: 2887.65, 16: 5716.79}
AT_32 = 10917.09


def timing(batch, ms, buckets=((10**6, 1.0),), allreduce=0.0, **settings):
    """Half of its compute is backward."""
    devices = settings.get("devices", 1)
    parts = [{"forward": ms / 2, "backward": ms / 2, "allreduce": allreduce}] * devices
    size = {"batch_size": None} if "batch_per_device" in settings else {"batch_size": batch}
    record = trial([0.9], (ms + allreduce) / batch, parts, **size, **settings)
    return dataclasses.replace(record, speed=dataclasses.replace(record.speed, buckets=buckets))


def predicted(records, devices, network, per_node=None, price=None, **info):
    scenario = Scenario(counts=[devices], network=network, devices_per_node=per_node, price=price)
    return from_sweep(findings(*records, **info), records[0], scenario)


@pytest.mark.parametrize("per_node", [8, None])
def test_32_gpus_are_predicted_better_than_by_doubling(per_node):
    forecast = from_throughputs(PUBLISHED, Scenario(counts=[32], devices_per_node=per_node))
    (prediction,) = forecast.predictions
    assert abs(prediction.samples_per_sec / AT_32 - 1) < 2 * PUBLISHED[16] / AT_32 - 1
    assert prediction.interval[0] < AT_32 < prediction.interval[1]
    assert [each.devices for each in forecast.held_out] == [4, 8, 16]


def test_compute_is_taken_at_the_per_device_batch():
    records = [timing(100, 100), timing(50, 60)]
    (prediction,) = predicted(records, 2, Network.stated(1e8, 0), price=3.6, target=0.8).predictions
    assert prediction.samples_per_sec == pytest.approx(100 / 0.070)  # 60 ms, and 1 MB at 100 MB/s
    assert prediction.scaling_efficiency == pytest.approx(100 / 70 / 2)
    assert (prediction.time_to_target, prediction.cost_to_target) == pytest.approx((0.7, 0.7 * 2 / 1000))
    assert prediction.interval[0] < prediction.samples_per_sec < prediction.interval[1]


def test_a_per_device_batch_that_was_not_measured_has_a_wide_range_and_says_so():
    forecast = predicted([timing(100, 100)], 4, Network.stated(1e12, 0))
    low, high = forecast.predictions[0].interval
    assert low < 1000 and high > 4000 and any("of 25 it is extrapolated" in each for each in forecast.assumptions)


@pytest.mark.parametrize(
    ("on", "ready", "exposed_ms"), [("cuda", 0, 0), ("cuda", 0.9, 10), ("cuda", 1, 15), ("cpu", 0, 15)]
)
def test_buckets_hide_behind_a_gpus_backward(on, ready, exposed_ms):
    records = [timing(100, 100, buckets=((10**6, ready),), batch_per_device=100, accelerator=on)]
    (prediction,) = predicted(records, 4, Network.stated(1e8, 0)).predictions
    assert prediction.samples_per_sec == pytest.approx(400 / (0.1 + exposed_ms / 1000))


def test_a_measured_point_is_predicted_without_itself():
    records = [timing(100, 100, batch_per_device=100), timing(200, 100, allreduce=25, batch_per_device=100, devices=2)]
    (held_out,) = predicted(records, 8, Network.stated(1e8, 0)).held_out
    assert (held_out.measured, held_out.predicted) == pytest.approx((200 / 0.125, 200 / 0.110))
    own = predicted(records, 4, None).predictions[0]
    assert own.samples_per_sec == pytest.approx(400 / (0.1 + 0.025 * 1.5))
    with pytest.raises(InputError, match="4 devices span nodes"):
        predicted(records, 4, None, per_node=2)


def test_warm_up_is_estimated_once():
    earlier = timing(100, 10_000)  # an epoch of 100 s
    evaluations = (dataclasses.replace(earlier.evaluations[0], seconds=5),)
    earlier = dataclasses.replace(earlier, steps=10, evaluations=evaluations, wall_seconds=120 + 100 + 5)
    longer = dataclasses.replace(earlier.trial.settings, epochs=90)
    assert Estimator([earlier]).seconds(longer) == pytest.approx(120 + 90 * 105)


def test_a_curve_is_carried_to_other_sizes_and_ranks():
    rows = tuple(
        CollectiveResult(size, size, "int8", "sum", CollectiveTiming(100 + size / 100, 0, 0, 0), None)
        for size in (8, 10**6)
    )
    run = ComparableRun("curve", "raydp", 2, rows=rows, metrics={"latency_us": 100, "peak_busbw": 0.1})
    assert Network.measured(run).seconds(2 * 10**6, 4, ring=True) == pytest.approx(300e-6 + 0.02 * 1.5)
    for change, message in (({"ranks": None}, "ranks"), ({"operation": "broadcast"}, "not an allreduce")):
        with pytest.raises(InputError, match=message):
            Network.measured(dataclasses.replace(run, **change))


@pytest.mark.parametrize(
    ("changes", "devices", "network", "message"),
    [
        ({}, 2, None, "shows no network"),
        ({}, 101, Network.stated(1e8, 0), "too small for 101 devices"),
        ({"caveats": ("simulated",)}, 2, Network.stated(1e8, 0), "shared devices"),
    ],
)
def test_what_cannot_be_predicted(changes, devices, network, message):
    with pytest.raises(InputError, match=message):
        predicted([timing(100, 100, **changes)], devices, network)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spreadsheets_csv(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("Samples_per_sec;Devices;x\r\n10;1;\r\n;;\r\n18;2;\r\n20;2;\r\n", encoding)
    assert read_throughputs(tmp_path / "a.csv") == {1: 10, 2: 19}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,10", "two device counts"),
        ("1,10\n1,20\n2,30", "to be a repeat"),
        ("1,10\n2,1,449", ":3: a row with more or fewer values"),
        ("1,10\n2,nan", ":3:"),
        ("0,1\n1,2", ":2:"),
    ],
)
def test_a_bad_csv(tmp_path, rows, message):
    (tmp_path / "a.csv").write_text(f"devices,samples_per_sec\n{rows}\n")
    with pytest.raises(InputError, match=message):
        read_throughputs(tmp_path / "a.csv")
