"""Adds what the user states about a run, and its log does not: the devices, the batch, and whose speed it has."""

from dataclasses import replace

from raydp.core.comparable import AS_PRINTED, PER_DEVICE, RATE_METRICS, ComparableRun, SpeedOf
from raydp.core.errors import InputError
from raydp.logs.runs import with_metrics
from raydp.logs.speeds import scaled
from raydp.logs.torch_xla import TorchXlaReader


def is_of_unknown_devices(run: ComparableRun) -> bool:
    """Returns whether a run's rates could be those of one device, or of all."""
    return run.unit_is_assumed or run.rate_unit.endswith(AS_PRINTED)


def with_speed_of(run: ComparableRun, speed_of: SpeedOf | None) -> ComparableRun:
    """Returns `run` with the user's word on whose rates it has, or without that, with a note if they are in doubt."""
    if not is_of_unknown_devices(run):
        _check_speed_of(run, speed_of)
        return run
    if speed_of is None:
        note = "The log does not say whether its speed is that of one device or of all"
        note += ", so it is taken as that of all." if run.unit_is_assumed else "."
        return run.with_note(f"{note} To say which, import it with --speed-of one or --speed-of all.")
    unit = run.rate_unit.removesuffix(AS_PRINTED) + (PER_DEVICE if speed_of == SpeedOf.ONE else "")
    return replace(run, rate_unit=unit, unit_is_assumed=False)


def _check_speed_of(run: ComparableRun, speed_of: SpeedOf | None) -> None:
    """Raises `InputError` if the user's word contradicts a log that says whose rates it has."""
    was_multiplied = RATE_METRICS.get(run.rate_unit + PER_DEVICE) in run.metrics  # by `with_ranks`
    shown = SpeedOf.ONE if run.rate_unit.endswith(PER_DEVICE) or was_multiplied else SpeedOf.ALL
    if speed_of not in (None, shown) and run.rates and run.rate_unit != "steps/s":
        whose = "one device" if shown == SpeedOf.ONE else "all devices"
        raise InputError(f"shows the speed of {whose}, which does not fit --speed-of {speed_of}.")


def with_ranks(run: ComparableRun, ranks: int | None) -> ComparableRun:
    """Returns `run` with the user's device count, and with its rates for all devices if their number is known."""
    if ranks and run.ranks and ranks != run.ranks:
        # A log of torch_xla has only one host's share of the devices, and of their throughput.
        if run.kind != TorchXlaReader.kind or ranks < run.ranks:
            raise InputError(f"shows {run.ranks} ranks, not the {ranks} of --ranks.")
        run = scaled(run, ranks / run.ranks, run.rate_unit)
    run = replace(run, ranks=ranks or run.ranks)
    if not run.rate_unit.endswith(PER_DEVICE):
        return run
    if run.ranks is None:
        return run.with_note("Its speed is that of one device. For that of all, give --ranks.")
    return scaled(with_metrics(run, quietly=True), run.ranks, run.rate_unit.removesuffix(PER_DEVICE))


def with_batch(run: ComparableRun, batch_size: int | None) -> ComparableRun:
    """Returns `run` with the user's global batch, which turns steps per second into samples per second."""
    if batch_size is None or run.rows:
        return run
    if (stated := run.facts.get("batch_size", str(batch_size))) != str(batch_size):
        raise InputError(f"shows a batch of {stated}, not the {batch_size} of --batch-size.")
    run = replace(run, facts=run.facts | {"batch_size": str(batch_size)})
    if run.rate_unit == "steps/s":
        return scaled(run, batch_size, "samples/s")
    return run if run.rates else run.with_note("It has no step time, so --batch-size gives no speed.")
