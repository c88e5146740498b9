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
from tests.support.records import checked, findings, trial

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


def from_rates(rates, devices, per_node=None):
    return from_throughputs(rates, Scenario(counts=[devices], devices_per_node=per_node)).predictions[0]


def test_the_cost_of_leaving_a_node_is_paid_once():
    prediction = from_rates({1: 100, 4: 396, 8: 780, 16: 1200}, 64, per_node=8)
    assert 0.9 * 4800 < prediction.samples_per_sec < 4800 and prediction.interval[0] < 2400


def test_a_fixed_overhead_goes_on_growing():
    rates = {count: 1 / (0.01 + 1 / count) for count in (16, 32, 64, 128)}
    assert from_rates({n: rates[n] for n in (16, 32, 64)}, 128, 8).samples_per_sec == pytest.approx(rates[128])


@pytest.mark.parametrize("per_node", [8, None])
def test_nothing_is_sure_beyond_a_node_that_was_not_left(per_node):
    low, high = from_rates({1: 100, 2: 200, 4: 400, 8: 800}, 16, per_node).interval
    assert low <= 400 and high >= 1600


@pytest.mark.parametrize("rates", [{8: 1000, 16: 900}, {8: 1000, 16: 2100}, {8: 1000, 16: 1500, 32: 10}])
def test_fewer_devices_are_no_faster_than_the_fewest_that_ran(rates):
    predictions = [from_rates(rates, devices) for devices in (1, 2, 4, 7, 8)]
    expected = [each.samples_per_sec for each in predictions]
    assert expected == sorted(expected) and expected[0] >= 125 and expected[-1] == pytest.approx(1000)
    assert all(each.interval[0] <= each.samples_per_sec <= each.interval[1] <= 1000 for each in predictions[:-1])


def chosen_batches(records, counts, **scenario):
    found = findings(*records, target=0.8)
    scenario = Scenario(counts=counts, network=Network.stated(1e9, 0), chooses_batch=True, **scenario)
    return from_sweep(found, records[0], scenario)


def test_the_batch_is_chosen_with_the_devices():
    forecast = chosen_batches([timing(25, 30)], [1, 32])
    assert [each.batch_size for each in forecast.predictions] == [25, 800]
    assert forecast.predictions[1].time_to_target is None and "batch of 800, so its score" in str(forecast.assumptions)
    given = chosen_batches([timing(25, 30)], [4], batch_per_device=10).predictions[0]
    assert given.batch_size == 40
    with pytest.raises(InputError, match="batch of 1,600, and the data has 1,000 samples"):
        chosen_batches([timing(25, 30)], [64])


def test_with_two_batch_sizes_it_takes_the_soonest_to_the_target():
    def reaching(batch, steps):
        record = timing(batch, 20 + batch)
        return dataclasses.replace(record, evaluations=(dataclasses.replace(record.evaluations[0], step=steps),))

    predictions = chosen_batches([reaching(10, 100), reaching(50, 20)], [1, 4]).predictions
    assert [each.batch_size for each in predictions] == [50, 160] and all(each.time_to_target for each in predictions)


def test_the_text_names_the_hardware_and_prints_no_more_than_it_knows():
    from raydp.commands.predict import forecast_lines

    lines = forecast_lines(predicted([timing(100, 100, accelerator="cpu")], 4, Network.stated(1e12, 0), price=25))
    assert lines[0] == "Predicted, not measured, where a device is 1 CPU core (A), at $25.00 an hour."
    assert "$6.6–$29" in lines[3] and "- These figures say nothing of GPUs or TPUs" in "\n".join(lines)


def test_a_csv_with_a_title_decimal_commas_and_words_for_a_header(tmp_path):
    (tmp_path / "a.csv").write_text("ResNet-50, March;\nDevices;Samples Per Sec\n1;367,29\n4;1449,48\n")
    assert read_throughputs(tmp_path / "a.csv") == {1: 367.29, 4: 1449.48}


def test_a_time_to_the_target_is_never_that_of_another_training():
    good, on_two = timing(100, 100, lr=0.1), checked(timing(100, 60, allreduce=5, lr=0.1, devices=2), "batch_norm")
    stopped = timing(100, 100, lr=1e-5, status="pruned")
    stopped = dataclasses.replace(stopped, evaluations=trial([0.1]).evaluations)
    assert predicted([stopped, good], 2, Network.stated(1e9, 0), target=0.8).predictions[0].time_to_target is None
    two, four = chosen_batches([good, on_two], [2, 4]).predictions
    assert (two.lr, two.time_to_target) == (0.1, pytest.approx(0.61)) and (four.lr, four.time_to_target) == (None, None)
