"""Describes what a release offers to programs, so that two releases can be compared."""

import dataclasses
import inspect

import typer

import raydp
from raydp.cli import app

# Every command that prints JSON, in the forms that have different keys. They run in fd5a75a/project.
COMMANDS = {
    "sweep": "sweep grid.yaml",
    "sweep, factored": "sweep factored.yaml",
    "sweep, search": "sweep search.yaml",
    "sweep --dry-run": "sweep grid.yaml --dry-run",
    "report": "report grid",
    "predict": "predict grid --devices 4",
    "predict, csv": "predict rates.csv --devices 8",
    "verify": "verify one.yaml",
    "verify, a fault": "verify one.yaml workload=summed.py:build",
    "doctor": "doctor",
    "allreduce": "allreduce -b 8 -e 64 -n 1 -w 0",
    "import": "import nccl.log xla.log wav2letter.log",
    "compare": "compare xla.log xla.log",
    "compare, curves": "compare nccl.log nccl.log",
}


def key_paths(document, path=""):
    """Returns the path of every key in a JSON document, such as `.trials[].metrics.speedup`."""
    if isinstance(document, dict):
        nested = (key_paths(value, f"{path}.{key}") for key, value in document.items())
        return {f"{path}.{key}" for key in document}.union(*nested)
    return set().union(*(key_paths(item, f"{path}[]") for item in document)) if isinstance(document, list) else set()


def flags():
    """Returns a line for each spelling of each flag and argument, with what it takes and its default."""
    root = typer.main.get_command(app)
    lines = []
    for name, command in {"raydp": root, **root.commands}.items():
        for position, each in enumerate(command.params):
            spellings = each.opts if each.param_type_name == "option" else [f"argument {position + 1}"]
            count = "required" if each.required else f"default={each.default}"
            takes = "switch" if getattr(each, "is_flag", False) else f"nargs={each.nargs} repeats={each.multiple}"
            lines += [f"{name} {spelling} {takes} {count}" for spelling in spellings]
    return lines


def python_api():
    """Returns a line for each public name, and for each of its parameters."""
    lines = list(raydp.__all__)
    callables = {name: getattr(raydp, name) for name in raydp.__all__ if name != "InputError"}
    for name, function in (callables | {"Job.load": raydp.Job.load}).items():
        for position, each in enumerate(inspect.signature(function).parameters.values()):
            place = position if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.description
            lines.append(f"{name}({each.name}, {place}{'' if each.default is each.empty else f', {each.default!r}'})")
    images = inspect.signature(raydp.load_images).return_annotation
    return lines + [f"load_images().{field.name}" for field in dataclasses.fields(images)]


def names_in_mlflow(client, sweep_id):
    """Returns the names of the params, metrics, tags and files of a sweep's runs."""
    sweep = client.get_run(sweep_id)
    trials = client.search_runs([sweep.info.experiment_id], f"tags.`mlflow.parentRunId` = '{sweep_id}'")
    names = set()
    for owner, run in [("sweep", sweep), *(("trial", run) for run in trials)]:
        files = [each.path for each in client.list_artifacts(run.info.run_id)]
        kinds = {"param": run.data.params, "metric": run.data.metrics, "tag": run.data.tags, "file": files}
        names |= {f"{owner} {kind} {name}" for kind, found in kinds.items() for name in found}
    return names
