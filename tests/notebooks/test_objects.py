"""Workloads that are given as objects, and the result as a notebook gets it."""

import dataclasses
import importlib
import linecache
import sys
import threading

import pytest

import raydp
from raydp.workloads.in_memory import object_source

CELL = """
import enum, torch, raydp
from torch import nn
SCALE, NAMES, points = 1.0, {"a", "b", "c"}, torch.linspace(-1, 1, 40).view(20, 2)

class Shift(enum.IntEnum):
    NONE = 0

class Net(nn.Linear):
    def forward(self, inputs):
        return Shift.NONE + super().forward(inputs) * SCALE

def with_bias(bias):
    def build(width=2):
        data = list(zip(points, (points[:, 0] > 0).long()))
        model = lambda: Net(2, width, bias and bool(NAMES))
        return raydp.Workload(model=model, train=data, test=data, loss=nn.CrossEntropyLoss())
    return build

build = with_bias(True)
"""


def run_cell(text, path="/tmp/ipykernel_1/1.py"):
    names = {"__name__": "__main__"}
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    exec(compile(text, path, "exec"), names)
    return names["build"]


def digest(workload):
    return object_source(workload, "<build>").digest


@pytest.mark.parametrize("form", [lambda build: build, lambda build: build()], ids=["function", "Workload"])
def test_the_digest_follows_the_code_and_the_data_and_nothing_else(form):
    first = digest(form(run_cell(CELL)))
    assert digest(form(run_cell(f"# a comment\n{CELL}", "/tmp/ipykernel_2/9.py"))) == first
    edits = [("1.0", "2.0"), ("* SCALE", "/ SCALE"), ("(True)", "(False)"), ("(-1,", "(-2,"), ("width=2", "width=3")]
    edits += [
        ("NONE = 0", "NONE = 1"),
        ('"c"', '"d"'),
        ("Loss()", "Loss(label_smoothing=0.1)"),
        ("(nn.Linear)", "(nn.Bilinear)"),
    ]
    assert len({first, *(digest(form(run_cell(CELL.replace(*edit)))) for edit in edits)}) == len(edits) + 1


@pytest.mark.parametrize(
    "imports",
    ["from helpers_of_a_cell import make", "def make():\n    import helpers_of_a_cell as own\n    return own.make()"],
    ids=["in the cell", "in a function"],
)
@pytest.mark.slow
def test_a_module_of_the_users_goes_to_the_replicas_as_it_is_now(sweep, tmp_path, monkeypatch, imports):
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules.pop("helpers_of_a_cell", None)
    module = tmp_path / "helpers_of_a_cell.py"
    module.write_text("from torch import nn\ndef make(): return nn.Linear(2, 2)\n")
    importlib.invalidate_caches()
    build = run_cell(imports + CELL.replace("Net(2, width, bias and bool(NAMES))", "make()"))
    first = sweep(workload=build).trials[0]
    assert sweep(workload=build, resume=True).trials[0].run_id == first.run_id
    module.write_text("from torch import nn\ndef make(): return nn.Sequential(nn.Linear(2, 9), nn.Linear(9, 2))\n")
    second = sweep(workload=build, resume=True).trials[0]
    assert second.run_id != first.run_id and second.metrics["test_loss"] != first.metrics["test_loss"]


def test_an_error_shows_the_cells_own_line(sweep):
    (trial,) = sweep(workload=run_cell(CELL.replace("* SCALE", "* SCALE.missing"))).trials
    assert trial.status == "failed" and "super().forward(inputs) * SCALE.missing" in trial.reason


def test_the_result_as_a_table_and_a_page(sweep):
    result = sweep(workload=run_cell(CELL), sweep={"args.width": [2, 3]}, env={"NOTE": "<b>"}, epochs=2)
    table = result.to_pandas()
    assert list(table["args.width"]) == [2, 3] and list(table.run_id) == [each.run_id for each in result.trials]
    assert list(table.test_loss) == [each.metrics["test_loss"] for each in result.trials]
    page = result._repr_mimebundle_()["text/html"]
    assert "<img" in page and "<th>args.width</th>" in page and "&lt;b&gt;" in page and "<b>" not in page
    assert "_findings" not in dataclasses.asdict(result)


def test_what_cannot_be_a_workload_is_refused(sweep):
    lock, build = threading.Lock(), run_cell(CELL)
    for keys, message in [
        ({"workload": lambda: lock and build()}, "cannot be sent to the replicas: cannot pickle '_thread.lock'"),
        ({"workload": build, "args": {"depth": 2}}, "args: do not suit .* 'depth'"),
        ({"workload": build(), "args": {"width": 2}}, "a Workload takes no args"),
        ({"workload": build().model()}, "is a Net. Give a raydp.Workload"),
        ({"workload": lambda: None}, "returned NoneType, not a raydp.Workload"),
    ]:
        with pytest.raises(raydp.InputError, match=message):
            sweep(**keys)


def test_a_sweep_leaves_the_cells_classes_as_they_were(sweep):
    build = run_cell(CELL)
    assert sweep(workload=build).recommendation  # whose model this process has loaded, to log it
    assert build.__globals__["Net"].forward.__globals__ is build.__globals__
