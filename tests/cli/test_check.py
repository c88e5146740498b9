"""`raydp sweep --check` tries a workload without Ray, and lists its problems at the user's own lines."""

import subprocess

import pytest

from tests.support.helpers import ROOT, TOY, command

BROKEN = """import torch
import raydp
from torch import nn

class Net(nn.Linear):
    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(logits := super().forward(x), labels), "logits": logits}

def auc(logits, labels):
    return logits.no_such_method()

def build():
    rows = [{"x": [float(n), 1.0], "labels": n % 2} for n in range(20)]
    return raydp.Workload(
        model=lambda: Net(2, 2),
        train=rows,
        validation=rows,
        test=[{"x": [1.0, 2.0, 3.0], "labels": 0}],
        metrics={"auc": auc, "pair": lambda logits, labels: logits[0]},
        scheduler=lambda optimizer, total_steps: 1 / 0,
    )
"""


@pytest.fixture
def problems(run_command, tmp_path):
    def run(text, *words):
        (tmp_path / "model.py").write_text(text)
        found = run_command("sweep", "lenet", "workload=model.py:build", *words, "--check", "--json", status=(0, 2))
        return [each.replace(f"{tmp_path}/", "") for each in found["problems"]]

    return run


def test_independent_problems_are_all_listed(problems):
    scheduler, metric, auc, pair, shape = problems(BROKEN, "metric=f1")
    assert "ZeroDivisionError" in scheduler and '"model.py", line 20' in scheduler
    assert metric.startswith("metric: the workload has no metric f1")
    assert "no_such_method" in auc and "metrics['auc']" in auc and '"model.py", line 10, in auc' in auc
    assert pair == "model.py:19: metrics['pair'] returned shape (2,), and not one number."
    assert "shapes cannot be multiplied" in shape and '"model.py", line 7, in forward' in shape


def test_each_wrong_member_has_its_own_line(problems):
    wrong = BROKEN.replace("lambda: Net(2, 2)", "Net(2, 2)").replace(
        "train=rows", "train=torch.utils.data.DataLoader(rows)"
    )
    model, train = problems(wrong)
    assert model.startswith("model.py:15: model must make") and train.startswith("model.py:16: train is a DataLoader")


LATE = """import random, torch, raydp

class Unseeded(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (torch.tensor([random.Random().random()]) for _ in range(99))

def build():
    return raydp.Workload(
        model=lambda: torch.nn.Linear(1, 1),
        train=Unseeded(),
        test=[torch.ones(1)],
        step=lambda model, batch: model(batch).mean().detach(),
        scheduler=lambda optimizer, total_steps: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20),
    )
"""


def test_what_would_show_only_late_in_a_sweep(problems):
    scheduler, stream = problems(LATE, "steps=30", "devices=2")
    assert scheduler.startswith("model.py:13: ValueError") and stream.startswith("model.py:10: train gives other")
    (gradient,) = problems(LATE, "steps=20", "devices=1")
    assert gradient.startswith("model.py:12: the loss gave no parameter a gradient")


def test_a_sound_workload_passes(run_command):
    output = run_command("sweep", "lenet", f"workload={TOY}", "args.validation=true", "--check")
    assert "The first step has a loss of" in output and "validation_accuracy" in output
    assert output.endswith("No problem was found.\n")


def test_a_script_has_nothing_to_check(run_command):
    assert "needs a workload" in run_command("sweep", ROOT / "jobs/script/spirals.yaml", "--check", status=2)


@pytest.mark.slow
def test_pdb_stops_in_the_model_and_ray_is_not_imported(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)  # which the tests' own Ray has set
    (tmp_path / "model.py").write_text(
        BROKEN.replace('        return {"loss"', '        breakpoint()\n        return {"loss"')
    )
    typed = "import sys\np ('probe', x.shape, 'ray' in sys.modules, len(sys.argv))\nq\n"
    words = command("sweep", "lenet", "workload=model.py:build", "--check")
    done = subprocess.run(words, cwd=tmp_path, input=typed, capture_output=True, text=True, timeout=300)
    assert "('probe', torch.Size([8, 2]), False, 1)" in done.stderr and done.returncode == 130
