"""Seeded properties of the readers: they give back what was written, and make up nothing from a damaged file.

RAYDP_FUZZ sets how many damaged files are tried for each sample.
"""

import contextlib
import json
import os
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydp.analysis.comparison import ALL_STEPS
from raydp.commands.compare import compare
from raydp.core.comparable import ComparableRun
from raydp.core.errors import InputError
from raydp.core.formats import decode, encode
from tests.logs.helpers import only, read, seeded
from tests.logs.test_trainers import mllog, nanogpt, timer_line, trainer_console, trainer_history
from tests.support import log_samples as samples

LINES = {  # each writes a step, its loss and its whole-numbered speed, and has the rate that this speed stands for
    "megatron": (lambda step, loss, ms: samples.megatron_line(step, loss, ms), lambda ms: 128_000 / ms),
    "torchtitan": (samples.torchtitan_line, float),
    "nanogpt": (lambda step, loss, ms: f"iter {step}: loss {loss}, time {ms}.00ms, mfu 1.00%\n", lambda ms: 1000 / ms),
    "torchvision": (
        lambda step, loss, rate: f"Epoch: [0]  [{step}/9999999]  eta: 0:00:01  img/s: {rate}  loss: {loss} (9.0)\n",
        float,
    ),
    "timer": (lambda step, loss, rate: timer_line(step, rate) + f"step {step} loss {loss}\n", float),
    "json": (lambda step, loss, rate: json.dumps({"loss": loss, "samples_per_sec": rate, "step": step}) + "\n", float),
}
NOISE = [
    "",
    "Saving to out/step_5.pt\n",
    "loss scale: 1024\n",
    "eval step 3 loss 77.5\n",
    "best loss 0.001 at step 2\n",
]
records = st.dictionaries(
    st.integers(0, 10**6),
    st.tuples(st.integers(1, 10**5).map(lambda count: count / 100), st.integers(1, 10**7), st.sampled_from(NOISE)),
    min_size=1,
    max_size=12,
).map(lambda each: dict(sorted(each.items())))


@seeded
@given(records, st.sampled_from(list(LINES)))
def test_losses_and_speeds_come_back_whatever_is_printed_between_them(steps, name):
    line, rate_of = LINES[name]
    run = only("".join(line(step, loss, speed) + noise for step, (loss, speed, noise) in steps.items()))
    assert run.losses == {step: loss for step, (loss, _, _) in steps.items()}
    rates = {step: rate_of(speed) for step, (_, speed, _) in steps.items()}
    evaluated = run.curves.get("eval_loss", {}) if name == "nanogpt" else {}
    assert run.rates == pytest.approx({step: rate for step, rate in rates.items() if step not in evaluated})


SAMPLES = {
    "trainer state": json.dumps({"log_history": trainer_history()}, indent=1),
    "trainer console": trainer_console(trainer_history()),
    "megatron": samples.megatron(steps=4, ranks=8),
    "torchtitan": "".join(samples.torchtitan_line(step, 9 / step) for step in range(1, 5)),
    "nanogpt": "tokens per iteration will be: 1,024\n" + nanogpt(5),
    "modded": "".join(
        f"step:{step}/9 train_loss:{9 / step} train_time:{70 * step}ms step_avg:nanms\n" for step in range(1, 5)
    ),
    "timm": "".join(
        f"Train: 1 [ {step}/90 (  7%)]  Loss: {9 / step} (6.8)  Time: 1.2s,  20.4/s  (0.6s,  42.9/s)\n"
        for step in (10, 20, 30)
    )
    + "Epoch: [0] Total time: 0:04:38\nTest: [ 4/4] Loss: 1.5 (1.25) Accuracy: 98/100\n",
    "mlperf": mllog(0, "global_batch_size", 8)
    + mllog(0, "train_samples", 80)
    + mllog(0, "epoch_start", epoch_num=0)
    + "".join(mllog(step, "train_loss", 9 / step, step_num=step) for step in (1, 2, 3))
    + mllog(4, "epoch_stop")
    + mllog(4, "eval_loss", 7.5, epoch_num=0)
    + mllog(5, "epoch_start", epoch_num=1),
    "lightning": "epoch,step,train_loss,val_loss,samples_per_sec\n0,4,2.5,,9\n0,9,2.25,,9\n0,9,,7.5,\n1,14,2.125,,9\n",
    "by epoch": "".join(f"Epoch {epoch}, Loss: {9 / epoch}\nVal Acc: 8{epoch}.5%\n" for epoch in range(1, 5)),
    "nccl-tests": samples.nccl(sizes=(8, 2**20, 2**24)),
    "torch_xla": samples.xla([1, 9, 9], devices=1),
    "wav2letter": samples.wav2letter(1, 2, 3),
}
ODD = [
    "nan",
    "inf",
    "-inf",
    "0",
    "-1",
    "1e999",
    "1e-320",
    "1e308",
    "9" * 30,
    "9" * 400,
    "1,5",
    "1.2.3",
    "",
    "null",
    "[]",
    "{}",
    '"',
    "٣",
]
_NUMBERS = re.compile(r"(?i)-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|-?inf")


def damaged(text, draw):
    """Returns `text` with odd numbers, or with parts cut, moved or mixed with those of another sample."""
    for _ in range(draw.randint(1, 4)):
        start = draw.randrange(len(text) + 1)
        end, lines, numbers = start + draw.randrange(40), text.splitlines(True), list(_NUMBERS.finditer(text))
        number = draw.choice(numbers).span() if numbers else (0, 0)
        other = draw.choice(draw.choice(list(SAMPLES.values())).splitlines(True))
        text = draw.choice(
            [
                *[text[: number[0]] + draw.choice(ODD) + text[number[1] :]] * 4,
                text[:start],
                text[:start] + text[end:],
                text[:start] + other + text[start:],
                text[:start] + chr(draw.randrange(256)) + text[start:],
                "".join(draw.sample(lines, len(lines))),
            ]
        )
    return text


def is_printed(value, text):
    """Returns whether `value` is a number in the text. A number that follows a word's hyphen may lose its sign."""
    printed = [float(each) for each in _NUMBERS.findall(text) + _NUMBERS.findall(text.replace(",", ""))]
    return any(repr(abs(each)) == repr(abs(value)) for each in printed)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_log_never_crashes_and_has_no_loss_that_it_does_not_print(name):
    draw, (clean,), read_some = random.Random(name), read(SAMPLES[name])[0], 0
    for _ in range(int(os.environ.get("RAYDP_FUZZ", 60))):
        text, runs = damaged(SAMPLES[name], draw), []
        print(repr(text))
        with contextlib.suppress(InputError):
            runs = read(text)[0]
        for run in runs:
            read_some += 1
            assert decode(encode(run), ComparableRun).losses.keys() == run.losses.keys()
            is_averaged = (
                any("averaged" in note for note in run.notes) or len(set(re.findall(r"\[\w+\]|Device=\S*", text))) > 1
            )
            assert is_averaged or all(is_printed(loss, text) for loss in run.losses.values())
            with contextlib.suppress(InputError):
                compare([[clean], [run]], 0.01, 0.02, ALL_STEPS).lines()
    assert read_some


@pytest.mark.parametrize(
    "piece",
    ["1", "1,", "1.", "1 ", " ", "a", "a ", "loss ", "(", "[1/", '{"a":', "val ", "step 1 ", "@", "# Rank 1 ", "wps "],
)
def test_long_lines_that_repeat_themselves_change_nothing(piece):
    starts = ("", "Train: 1 [1/2 (", "step: 9 loss: x ", "busbw ", "8 2 float sum ")
    lines = [f"{start}{piece * (length // len(piece))}x\n" for start in starts for length in (3000, 60_000)]
    assert only("step 7 loss 2.5\n" + "".join(lines)).losses == {7: 2.5}
