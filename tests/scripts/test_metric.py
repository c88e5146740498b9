import math

import pytest

from raydp.cluster.script_output import KEPT_BYTES, ScriptOutput
from raydp.core.metric import Metric, direction_of, lines_of, names_in, stored_name


def value(name, text, pattern=None):
    metric = Metric(name=stored_name(name), pattern=pattern, higher_is_better=True)
    return (found := metric.find(lines_of(text)[-1])) and found.value


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("val loss", "step 250: train loss 1.9, val loss 1.23", 1.23),
        ("val loss", "2026-01-05 INFO done, avg Val/Loss = 1.5e-3.", 0.0015),
        ("Val Acc", "Epoch [1/4] Loss: 0.5 \x1b[1;32mVal Acc:\x1b[0m 87.3% Time: 2s", 0.873),
        ("accuracy", "Test set: Average loss: 0.04, Accuracy: 9800/10000 (98%)", 0.98),
        ("eval_f1", "{'eval_loss': '0.9', 'eval_f1': '0.4', 'epoch': '1'}", 0.4),
        ("eval_f1", '{"eval_f1": 0.4, "eval_f1_macro": 0.1}', 0.4),
        ("eval_f1", "  eval_f1                 =     0.4257", 0.4257),
        (
            "val_loss",
            "\rEpoch 0:  5%|▌ | 1/20 [val_loss=0.9]\rEpoch 0: 100%|██| 20/20 [9.1it/s, val_loss=0.512]",
            0.512,
        ),
        ("test_acc", "│  test_acc  │  0.9125  │", 0.9125),
        ("acc", "{'acc': tensor(0.75, device='cuda:0')}", 0.75),
        ("f1", "{'f1': np.float64(0.25)}", 0.25),
        ("Acc@1", " * Acc@1 76.130 Acc@5 92.862", 76.13),
        ("perplexity", "perplexity: 1,234.5", 1234.5),
        ("reward", "mean reward is -3", -3),
        ("acc", "top5 acc 0.95 acc 0.7 balanced acc 0.6", 0.7),
        ("val loss", "val loss 0.52, best_so_far: val loss 0.40", 0.52),
        ("val loss", "val loss [3/10]: 0.5", 0.5),
        ("val acc", "Val Acc (%): 87.3", 0.873),
        ("val loss", "computing val loss (200 batches)", None),
        ("loss", "val loss 1.0, train_loss=2.0, eval/loss: 3", None),
        ("val loss", "best val loss 1.0", None),
        ("val loss", "val loss improved from 0.5", None),
        ("val loss", "val loss 1,25", None),
        ("val loss", "val loss 2.5k", None),
        ("validation", "validation: 5s", None),
        ("latency", "latency: 12 ms", 12),
        ("validation", "Validation:  40%|████  | 2/5", None),
        ("loss", "loss information follows", None),
    ],
)
def test_a_value_is_found_by_its_name(name, text, expected):
    assert value(name, text) == expected


def test_a_pattern_and_a_value_that_is_not_a_number():
    assert value("acc", "got 87.3% right", r"got ([\d.]+)%") == 0.873
    assert value("acc", "got ... right", r"got ([\d.]+)") is None
    assert math.isnan(value("val loss", "val loss nan"))


def test_the_direction_comes_from_the_name_only_where_it_tells():
    names = "val_loss", "top_1_error", "eval_f1", "val_acc", "ppl", "quality"
    assert list(map(direction_of, names)) == [False, None, True, True, False, None]


def test_the_names_that_are_listed_find_their_values():
    line = "Epoch [1/4] Loss: 0.5 Val Acc: 87.30% {'eval_f1': 0.4}"
    assert {name: value(name, line) for name in names_in(line)}.items() >= {"Val Acc": 0.873, "eval_f1": 0.4}.items()


def test_a_progress_bar_that_repeats_a_value_is_no_new_evaluation(tmp_path):
    output, found = ScriptOutput(tmp_path / "log", Metric(name="acc", higher_is_better=True), ()), []
    for text in ("\r 5%| acc=0.5", "\r 9%| acc=0.5", "\r 9%| acc=0.5\r10%| acc=0.6", "\nacc 0.6\n"):
        with output.path.open("a") as file:
            file.write(text)
        found.append(output.value_before(output.size))
    assert found == [0.5, None, 0.6, 0.6]


def test_a_longer_name_is_used_only_while_the_exact_one_is_missing(tmp_path):
    output, found = ScriptOutput(tmp_path / "log", Metric(name="loss", higher_is_better=False), ()), []
    for text in ("recon loss 3\nkl loss 9\n", "loss 2\nrecon loss 1\n"):
        with output.path.open("a") as file:
            file.write(text)
        found.append((output.value_before(output.size), output.metric_line))
    assert found == [(3, "recon loss 3"), (2, "loss 2")]


def test_long_output_keeps_both_ends_and_no_part_of_a_secret(tmp_path):
    output = ScriptOutput(tmp_path / "log", None, ["sesame-sesame-sesame"])
    output.path.write_bytes(b"first \xff\n" + b"key sesame-sesame-sesame\n" * 100_000 + b"s3://me:hunter2@host last")
    kept = output.kept()
    assert len(kept) < KEPT_BYTES and kept.startswith(b"first") and kept.endswith(b"s3://me:***@host last")
    assert b"raydp left out" in kept and b"ses" not in kept and b"ame" not in kept
