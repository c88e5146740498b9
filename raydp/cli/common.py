"""The arguments, output and error handling that the commands have in common."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from raydp.core.comparable import SpeedOf
from raydp.core.errors import InputError, StorageError
from raydp.core.messages import logger, show_messages
from raydp.driver.resolved_job import ResolvedJob, resolve_job
from raydp.job.job import load_job

JobArgument = Annotated[str, typer.Argument(metavar="JOB", help="A job file, or a built-in job such as lenet.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="lr=0.1 fixes a setting; devices=1,2 sweeps it.")
]
Address = Annotated[
    str | None,
    typer.Option(help="A Ray head's HOST:PORT, auto, or slurm. Default: RAY_ADDRESS, or a private Ray."),
]
PatternOption = Annotated[
    str | None, typer.Option(help="For other logs: a regular expression with groups such as loss, rate and step.")
]
SpeedOfOption = Annotated[
    SpeedOf | None, typer.Option(help="Whether a speed is of one device or of all, where the log does not say.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else, on stdout.")]


def load_resolved_job(job: str, overrides: list[str] | None, address: str | None) -> ResolvedJob:
    """Returns the job that the command line names, checked against its workload's code."""
    return resolve_job(load_job(job, overrides or ()), address)


@contextlib.contextmanager
def working() -> Iterator[None]:
    """Wraps a command's work. It sends stdout to stderr, and turns known errors into a message and an exit status.

    That keeps stdout for the result alone. The file descriptor itself is redirected, because Ray relays whatever a
    replica prints, and some of that comes from C++.
    """
    show_messages()
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    except (InputError, StorageError) as error:
        logger.error(str(error))
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt as interruption:
        raise typer.Exit(getattr(interruption, "exit_status", 130)) from None
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def show(as_json: bool, document: Any, lines: Iterable[str]) -> None:
    """Prints a command's result as `lines`. With `--json`, it prints `document`, and the lines go to stderr."""
    print("\n".join(lines), file=sys.stderr if as_json else sys.stdout, flush=True)
    if as_json:
        finite = json.loads(json.dumps(document), parse_constant=lambda _: None)  # NaN and infinity become null
        print(json.dumps(finite, indent=2), flush=True)
