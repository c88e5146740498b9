"""Defines the arguments and the exit status of `raydp allreduce`."""

import os
import re
from typing import Annotated, Any, cast, get_args

import typer

from raydp.cli.common import Address, AsJson, show, working
from raydp.collectives.request import TYPES, BenchmarkRequest, Reduction
from raydp.core.errors import InputError, SettingError, did_you_mean
from raydp.core.settings import Settings
from raydp.job.schema import checked, checked_axis, find_conflict

MAX_SIZES = 10_000


def allreduce(
    smallest: Annotated[str, typer.Option("-b", "--minbytes", help="The first size.")] = "8",
    largest: Annotated[str, typer.Option("-e", "--maxbytes", help="The last size, such as 1G.")] = "64M",
    factor: Annotated[
        int | None, typer.Option("-f", "--stepfactor", min=1, help="Multiply sizes by this. Default: 2.")
    ] = None,
    increment: Annotated[str | None, typer.Option("-i", "--stepbytes", help="Or add this to them.")] = None,
    iterations: Annotated[int, typer.Option("-n", "--iters", min=1)] = 20,
    warmup: Annotated[int, typer.Option("-w", "--warmup_iters", min=0)] = 5,
    checks: Annotated[int, typer.Option("-c", "--check", min=0, help="How often to check the values.")] = 1,
    datatype: Annotated[str, typer.Option("-d", "--datatype", help=", ".join(TYPES))] = "float",
    op: Annotated[str, typer.Option("-o", "--op", help=", ".join(get_args(Reduction)))] = "sum",
    gpus: Annotated[int, typer.Option("-g", "--ngpus", help="Only 1: each rank is a process.")] = 1,
    devices: Annotated[str, typer.Option(help="The number of ranks; 2,4 runs both.")] = "2",
    devices_per_node: Annotated[int | None, typer.Option(min=1)] = None,
    accelerator: Annotated[str, typer.Option(help="auto, cpu, cuda or xla.")] = "auto",
    collective: Annotated[str, typer.Option(help="auto, gloo, nccl, xla or shm.")] = "auto",
    share_devices: Annotated[bool, typer.Option("--share-devices", help="Let ranks share a GPU or a core.")] = False,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="For the ranks. May be repeated.")] = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Measure allreduce latency and bandwidth, with the flags and the table of nccl-tests."""
    with os.fdopen(os.dup(2 if as_json else 1), "w", buffering=1) as table, working():
        if gpus != 1:
            raise InputError(f"-g: each rank has one device. Use --devices {gpus}.")
        for flag, value, choices in (("-d", datatype, TYPES), ("-o", op, get_args(Reduction))):
            if value not in choices:
                raise InputError(f"{flag}: there is no {value!r}. {did_you_mean(value, choices)}")
        sizes = _sizes(_bytes("-b", smallest), _bytes("-e", largest), factor, increment, TYPES[datatype][1])
        request = BenchmarkRequest(
            sizes=sizes, iterations=iterations, warmup=warmup, checks=checks, type=datatype, op=cast(Reduction, op)
        )
        options = {"devices_per_node": devices_per_node, "accelerator": accelerator, "collective": collective}
        grid = _grid(devices, env or [], options | {"share_devices": share_devices})
        from raydp.commands.allreduce import run_allreduce
        from raydp.commands.import_logs import run_as_json, run_in_words

        results = run_allreduce(grid, request, address, lambda lines: print(lines, file=table))
    runs = [run_as_json(*each) for each in results]
    show(as_json, runs[0] | {"runs": runs}, [f"# {line}" for each in results for line in run_in_words(*each)])
    raise typer.Exit(int(any(run.failure for _, run in results)))


def _bytes(flag: str, text: str) -> int:
    """Returns the number of bytes in a size such as `64K`."""
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([KMG]?)", text.upper())):
        raise InputError(f"{flag}: {text!r} is not a size, such as 8, 64K, 1M or 1G.")
    return int(float(found[1]) * 1024 ** " KMG".index(found[2] or " "))


def _sizes(size: int, largest: int, factor: int | None, increment: str | None, element: int) -> tuple[int, ...]:
    """Returns the sizes to measure, rounded down to whole elements of `element` bytes.

    As in nccl-tests, a factor above 1 takes precedence over an increment.
    """
    factor = factor or (1 if increment else 2)
    step = 0 if factor > 1 else _bytes("-i", increment or "1M")
    if factor == 1 and step == 0:
        raise InputError("-i: the increment has to be above 0.")
    sizes: list[int] = []
    while size <= largest:
        sizes.append(size // element * element)
        size = max(size * factor + step, size + 1)
        if len(sizes) > MAX_SIZES:
            raise InputError(f"-i gives more than {MAX_SIZES:,} sizes. Raise it.")
    if not any(sizes):
        raise InputError(f"-b, -e and -f give no size of at least one element ({element} bytes).")
    return tuple(size for size in dict.fromkeys(sizes) if size)


def _grid(devices: str, variables: list[str], options: dict[str, Any]) -> list[Settings]:
    """Returns the settings for each device count, checked by the same rules as a job's."""
    if bare := next((each for each in variables if "=" not in each), None):
        raise InputError(f"--env: {bare!r} is not NAME=VALUE.")
    try:
        values = {name: checked(name, value) for name, value in options.items()}
        values["env"] = checked("env", dict(each.split("=", 1) for each in variables))
        grid = [Settings(devices=count, **values) for count in checked_axis("devices", devices.split(","))]
        if conflict := find_conflict(grid[0]):
            raise conflict
    except SettingError as error:
        raise InputError(f"--{error.setting.replace('_', '-')}: {error.problem}") from None
    if any(settings.devices < 2 for settings in grid):
        raise InputError("--devices: an allreduce needs at least 2.")
    return grid
