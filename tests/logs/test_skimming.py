"""A long log gives the same runs whether its lines are skimmed or all read."""

import random

import pytest

from raydp.logs import collector, json_arrays, skimming, text
from tests.logs.helpers import only, read

FORMATS = {  # a header, a step's line and an evaluation's
    "lines": ("", "epoch {epoch} step {step} loss {loss}\n", "val loss {loss}\n"),
    "ranks": ("", "[rank{rank}]:epoch {epoch} step {step} loss {loss}\n", "step {step} loss {loss} val_loss 7\n"),
    "two lines": ("", "epoch {epoch} step {step} loss {loss}\nepoch {epoch} step {step} img/s 9\n", "val acc 7\n"),
    "CSV": ("epoch,step,loss,val_loss\n", "{epoch},{step},{loss},\n", "{epoch},{step},{loss},7\n"),
    "JSON": ("", '{{"epoch": {epoch}, "loss": {loss}, "step": {step}}}\n', '{{"eval_loss": 7, "step": {step}}}\n'),
    "torch_xla": (
        "",
        "Training Device=xla:0/{rank} Epoch={epoch} Step={step} Loss={loss} Rate=9 GlobalRate={loss} Time=03:04:05\n",
        "Saving\n",
    ),
}


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    limits = {"MAX_STEPS": 900, "MAX_VALUES": 900, "MAX_SAMPLED_VALUES": 400, "ENOUGH_STEPS": 200, "_CHECK_EVERY": 1}
    for name, limit in limits.items():
        monkeypatch.setattr(collector, name, limit)
    monkeypatch.setattr(text, "_BLOCK_BYTES", 4096)
    monkeypatch.setattr(json_arrays, "_HEAD", 4096)


def long_log(name, draw):
    """Returns a log whose epochs restart their steps or do not, and which is resumed from a little before its end."""
    header, line, evaluation = FORMATS[name]
    stride, restarts, ranks = draw.choice([1, 10]), draw.choice([False, True]), range(3 if "{rank}" in line else 1)
    positions = [(count // 1500, (count % 1500 if restarts else count) * stride) for count in range(4000)]
    lines = [header]
    for epoch, step in positions + positions[-3:]:
        values = {"epoch": epoch, "step": step}
        lines += [line.format(**values, rank=rank, loss=f"{draw.uniform(1, 20):.2f}") for rank in ranks]
        lines += [evaluation.format(**values, loss=2.5)] * (draw.random() < 0.003)
    return "".join(lines)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", FORMATS)
def test_skimming_changes_nothing_but_the_work(name, seed, monkeypatch):
    log, added, add = long_log(name, random.Random(seed)), [], collector.Collector.add
    monkeypatch.setattr(collector.Collector, "add", lambda *given, **named: added.append(1) or add(*given, **named))
    skimmed, work = read(log), len(added)
    monkeypatch.setattr(skimming, "MAX_SHAPES", 0)
    assert skimmed == read(log)
    assert work < 0.75 * (len(added) - work)


def test_a_log_from_many_ranks_is_sampled_sooner_but_keeps_enough_steps():
    def log(steps):
        return "".join(f"[rank{rank}]:step {step} loss {rank}\n" for step in range(steps) for rank in range(9))

    assert only(log(200)).losses == dict.fromkeys(range(200), 4)
    run = only(log(800))
    assert 90 < len(run.losses) <= 200 and set(run.losses.values()) == {4}


def test_an_evaluation_on_a_steps_line_is_never_skimmed():
    lines = [f"step {step} loss 2.5{' val_loss 7' * (step >= 3200)}\n" for step in range(4000)]
    assert only("".join(lines)).curves["val_loss"] == dict.fromkeys(range(3200, 4000), 7)


@pytest.mark.parametrize(
    "line", ['{{"run": {number}, "step": {step}, "loss": 2.5}}\n', "step {step} loss_{number} 2.5\n"]
)
def test_a_rare_series_whose_name_differs_only_in_a_digit_is_kept_whole(line):
    numbered = [(step, number) for step in range(4000) for number in (1, 2) if number == 1 or step % 50 == 0]
    run = read("".join(line.format(step=step, number=number) for step, number in numbered))[0][-1]
    assert list(run.losses or run.curves["loss_2"]) == list(range(0, 4000, 50))
