"""What checkpoints cost as a trial grows long, and what is left of them after damage."""

import contextlib
import dataclasses
import tracemalloc
from typing import get_args

import pytest

import raydp
from raydp.core.equivalence import Cause
from raydp.core.events import Evaluated, Progress, RankInfo, RanksPlaced, ReplicasDiffer, StepTimings
from raydp.core.history import History, fold
from raydp.driver.checkpoint_format import Checkpoint, decode, encode
from raydp.driver.checkpoints import Checkpoints
from raydp.job.job import as_spec
from tests.support.servers import Proxy


def after_epoch(history):
    first = history.steps
    timings = {"seconds": (0.25,) * 10, "samples": (8,) * 10, "steady": (True,) * 10, "lost_seconds": 0.5}
    for event in (
        Progress(first_step=first, losses=(0.5,) * 10),
        StepTimings(first_step=first, **timings),
        Evaluated(step=first + 10, metrics={"test_loss": 0.5}),
    ):
        history = fold(history, event, 1.0)
    return dataclasses.replace(history, paused_at=0.0)  # which is not stored


def opened(storage):
    checkpoints = Checkpoints(as_spec(raydp.Job(workload="lenet", storage=str(storage))), resuming=True)
    checkpoints.sweep_id = "sweep"
    return checkpoints


def train(checkpoints, epochs, history=History()):  # noqa: B008
    """Saves a checkpoint after each epoch, and returns them all."""
    saved = []
    for _ in range(epochs):
        history = after_epoch(history)
        saved.append(Checkpoint(step=history.steps, history=history, state=b"state %d" % history.steps))
        checkpoints.save("key", saved[-1])
    return saved


def test_ten_times_the_epochs_take_ten_times_the_bytes_and_no_more_listings(tmp_path):
    def cost(epochs):
        checkpoints, sizes, listings = opened(f"file://{tmp_path}/{epochs}"), [], []
        write, paths = checkpoints._write, checkpoints._paths
        checkpoints._write = lambda path, content: (sizes.append(len(content)), write(path, content))
        checkpoints._paths = lambda *arguments: (listings.append(arguments), paths(*arguments))[1]
        last = train(checkpoints, epochs)[-1]
        assert opened(tmp_path / str(epochs)).latest("key") == last
        assert len(list((tmp_path / str(epochs)).rglob("*.ckpt"))) == 2
        return sum(sizes), len(listings)

    (short, few), (long, many) = cost(10), cost(100)
    assert long < 11 * short and many == few


def test_fold_does_not_copy_a_long_history():
    history = History()
    for _ in range(2000):
        history = after_epoch(history)
    tracemalloc.start()
    later = [history := after_epoch(history) for _ in range(20)]
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 200_000 and [len(each.evaluations) for each in later] == list(range(2001, 2021))  # 20 copies: 1 MB


def test_a_history_that_goes_back_leaves_the_abandoned_one_as_it_was():
    start = after_epoch(History())
    abandoned = fold(start, Evaluated(step=20, metrics={"a": 1.0}), 1.0)
    again = fold(start, Evaluated(step=20, metrics={"b": 2.0}), 1.0)
    assert [list(each.evaluations[-1].metrics) for each in (start, abandoned, again)] == [["test_loss"], ["a"], ["b"]]


def test_damage_to_any_one_file_costs_at_most_one_checkpoint(tmp_path):
    *_, before, last = train(opened(tmp_path), 6)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    found = []
    for damaged, content in files.items():
        damaged.write_bytes(content[:-3])
        found.append(opened(tmp_path).latest("key"))
        for path, whole in files.items():
            path.write_bytes(whole)
    assert found.count(before) == 3 and found.count(last) == len(files) - 3


def test_a_trial_that_is_resumed_on_other_hardware_keeps_every_field(tmp_path):
    train(opened(tmp_path), 3)
    checkpoints = opened(tmp_path)
    history = train(checkpoints, 3, checkpoints.latest("key").history)[-1].history
    rank = RankInfo(host="h", address="a", node_id="n", device="other", threads=1, cores=1)
    cause = get_args(Cause)[0]
    for event in (RanksPlaced(ranks=(rank,)), ReplicasDiffer((cause,))):
        history = fold(history, event, 1.0)
    last = train(checkpoints, 3, history)[-1]
    assert opened(tmp_path).latest("key") == last and len(list(tmp_path.rglob("*.ckpt"))) == 2
    assert (len(last.history.progress), len(last.history.timing_windows), last.history.differences) == (9, 3, (cause,))


def test_a_write_that_a_remote_store_refuses_spoils_no_later_checkpoint(tmp_path):
    checkpoints = opened(tmp_path)
    history = train(checkpoints, 3)[-1].history
    blocked = tmp_path / "sweep/key/step-000000000040.ckpt"
    blocked.mkdir()
    checkpoints._local = False
    last = train(checkpoints, 3, history)[-1]
    blocked.rmdir()
    assert opened(tmp_path).latest("key") == last


def test_any_damage_to_a_checkpoint_is_noticed():
    content = encode(checkpoint := Checkpoint(step=7, history=History(steps=7), state=b"the\nstate"))
    assert decode(content) == checkpoint
    for place in range(len(content)):
        assert decode(content[:place]) is None
        assert decode(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]) is None


@pytest.mark.parametrize(("option", "limit"), [("", 1), ("&retry_limit_seconds=1", 900)])
def test_a_google_store_that_is_down_is_given_up_on(monkeypatch, option, limit):
    monkeypatch.setattr("raydp.driver.checkpoints.RETRY_SECONDS", limit)  # the URI's own limit goes first
    with contextlib.closing(Proxy(port=None)) as down:
        down.rule = lambda path, body: (503, b"down")
        storage = f"gs://anonymous@bucket/runs?scheme=http&endpoint_override=127.0.0.1:{down.server_port}{option}"
        with pytest.raises(raydp.InputError, match=r"storage: cannot write to gs://.*Retry policy exhausted"):
            Checkpoints(as_spec(raydp.Job(workload="lenet", storage=storage)), resuming=False)
