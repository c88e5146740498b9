"""What `raydp import`, `compare` and `predict` make of the speeds in trainers' logs."""

import os
import pty
import subprocess
import sys

import pytest

from raydp.tracking.comparable_runs import MAX_POINTS
from tests.support import log_samples as samples
from tests.support.helpers import history


@pytest.fixture(autouse=True)
def logs(tmp_path):
    texts = {
        "8": samples.megatron(970, steps=9, ranks=8),
        "16": samples.megatron(500, steps=9, ranks=16),
        "titan8": "".join(samples.torchtitan_line(step, 9 / step, 10_000) for step in range(1, 20)),
        "titan16": "".join(samples.torchtitan_line(step, 9 / step, 9000) for step in range(50, 70)),
        "steps": "".join(f"iter {step}: loss 2.5, time 250.00ms, mfu 1.00%\n" for step in range(20)),
        "own8": "".join(f"step {step} loss 2.5 img/s 300\n" for step in range(20)),
        "own16": "".join(f"step {step} loss 2.5 img/s 270\n" for step in range(20)),
        "weak16": samples.megatron(1000, steps=9, ranks=16).replace(" 128 ", " 256 "),
        "losses": "".join(f"step {step} loss {10 / step}\n" for step in range(1, 10)),
        "epochs": "".join(f"epoch {epoch} loss {10 / epoch}\n" for epoch in range(1, 10)),
    }
    for name, text in texts.items():
        (tmp_path / f"{name}.log").write_text(text)


def test_compare_gives_a_speed_verdict_or_says_why_there_is_none(run_command):
    result = run_command("compare", "8.log", "16.log", "--json")
    assert (result["loss"]["verdict"], result["speed"]["verdict"]) == ("match", "faster")
    assert (result["speed"]["ratio"], result["speed"]["unit"]) == (pytest.approx(1.94), "samples/s")
    assert "Speed: no verdict. B has no throughput" in run_command("compare", "8.log", "losses.log")
    assert "Neither side has a throughput" in run_command("compare", "losses.log", "losses.log", "--json")["notes"][0]
    apart = run_command("compare", "titan8.log", "titan16.log", status=1)
    assert "Loss: no verdict. The losses have no step in common" in apart and "speeds of one device" in apart
    assert "A's losses are by step, and B's by epoch" in run_command("compare", "losses.log", "epochs.log", status=2)


def test_two_logs_give_a_scaling_table(run_command):
    result = run_command("predict", "16.log", "8.log", "--devices", 32, "--json")
    assert result["measured"][1] == pytest.approx(
        {"devices": 16, "samples_per_sec": 256, "speedup": 1.94, "scaling_efficiency": 0.97}
    )
    assert 256 < result["predictions"][0]["samples_per_sec"] < 512
    text = run_command("predict", "titan8.log", "titan16.log", "--ranks", "8,16", "--devices", 32)
    assert "16 144,000 1.80× 0.90" in " ".join(text.split()) and "predicted tokens/s" in text


def test_the_user_says_whose_speed_a_log_has_when_importing_or_when_predicting(run_command):
    def ids(*options):
        return [
            run_command("import", f"own{n}.log", "--ranks", n, *options, "--json")["runs"][0]["run_id"] for n in (8, 16)
        ]

    for words in (["own8.log", "own16.log", "--ranks", "8,16"], ids()):
        assert run_command("predict", *words, "--speed-of", "one", "--json")["measured"][1]["speedup"] == pytest.approx(
            1.8
        )
    result = run_command("predict", *ids("--speed-of", "one"), "--speed-of", "one", "--json")
    assert result["measured"][1]["samples_per_sec"] == pytest.approx(16 * 270)
    assert [each["devices"] for each in result["predictions"]] == [32]


def test_the_batches_in_the_logs_decide_how_the_losses_grow(run_command):
    strong, weak = (run_command("predict", "8.log", log, "--devices", 256) for log in ("16.log", "weak16.log"))
    assert "the losses grow" in strong and "256 devices are more than the 128 samples of a step" in strong
    assert "the losses die down" in weak and "expect the low end" not in weak


def test_a_table_that_is_hard_to_believe_says_so(run_command, tmp_path):
    assert "Check" not in run_command("predict", "titan8.log", "titan16.log", "--ranks", "8,16")
    assert "16 devices are slower than 8. Check" in run_command(
        "predict", "own8.log", "own16.log", "--ranks", "8,16", "--speed-of", "all"
    )
    (tmp_path / "rates.csv").write_text("devices,samples_per_sec\n8,100\n16,400\n")
    assert "16 devices are 2.00× as efficient as 8. Check" in run_command("predict", "rates.csv")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("8.log titan16.log", "How many devices ran? That is not stated in titan16.log."),
        ("8.log 16.log --ranks 8", "one count for each of the 2 logs"),
        ("8.log 16.log --ranks 8,32", "16.log: shows 16 ranks"),
        ("8.log titan16.log --ranks 8,16", "different units"),
        ("8.log steps.log --ranks 8,16", "raydp import --batch-size"),
        ("8.log losses.log", "losses.log has no throughput"),
        ("own8.log own16.log --ranks 8,16", "Is the speed in own8.log, own16.log that of one device, or of all?"),
        ("titan8.log titan16.log --ranks 8,16 --speed-of all", "does not fit --speed-of all"),
        ("8.log --speed-of one", "two logs or more"),
        ("titan8.log titan16.log --ranks 8,8", "two device counts or more"),
        ("8.log", "If it is a log, give two or more"),
    ],
)
def test_predict_asks_for_what_the_logs_leave_out(run_command, words, message):
    assert message in run_command("predict", *words.split(), "--devices", 32, status=2)


def test_imported_runs_predict_as_their_logs_do(run_command, client):
    (stated,) = run_command("import", "8.log", "--json")["runs"]
    (given,) = run_command("import", "steps.log", "--ranks", 16, "--batch-size", 64, "--json")["runs"]
    assert history(client, given["run_id"], "samples_per_sec/by_step") == dict.fromkeys(range(20), 256)
    result = run_command("predict", stated["run_id"], given["run_id"], "--devices", 32, "--json")
    assert result["measured"][1]["speedup"] == pytest.approx(1.94)
    assert "The global batch is 128 on 8, 64 on 16 devices." in result["assumptions"]
    assert "two device counts" in run_command("predict", stated["run_id"], "--devices", 32, status=2)


def test_mlflow_gets_a_sample_of_a_long_curve_and_compare_all_of_it(run_command, client, tmp_path):
    lines = [f"step {step} loss {9 / step}\n" for step in range(1, MAX_POINTS + 3)]
    (tmp_path / "long").write_text("".join([*lines[:50], "val acc 0.25\n", *lines[50:], "val acc 0.5\n"]))
    (run,) = run_command("import", "long", "--json")["runs"]
    stored = history(client, run["run_id"])
    assert len(stored) <= MAX_POINTS and max(stored) == len(lines) and run["metrics"] == {"val_acc": 0.5}
    assert history(client, run["run_id"], "val_acc") == {50: 0.25, len(lines): 0.5}
    assert run_command("compare", run["run_id"], "long", "--json")["loss"]["steps"] == len(lines)


def test_a_terminal_shows_a_bar_for_a_large_file(tmp_path):
    (tmp_path / "[bold]large").write_text(samples.megatron(steps=4000))
    ours, theirs = pty.openpty()
    command, variables = [sys.executable, "-m", "raydp", "compare", "[bold]large", "8.log"], {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=theirs, env=os.environ | variables):
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # which is how a terminal ends
            while True:
                shown += terminal.read(4096)
    assert b"Reading [bold]large" in shown and b"1.3/1.3 MB" in shown and b"Reading 8.log" not in shown
