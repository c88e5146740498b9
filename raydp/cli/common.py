"""What all commands share: their usual arguments, their output and their exit status."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raydp.core.errors import InputError, StorageError
from raydp.core.messages import logger, show_messages
from raydp.driver.resolved_job import ResolvedJob

if TYPE_CHECKING:
    pass

JobArgument = Annotated[str, typer.Argument(metavar="JOB", help="A job file, or a built-in job such as lenet.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="lr=0.1 fixes a setting; devices=1,2 makes an axis."),
]
Address = Annotated[
    str | None, typer.Option(help="A Ray head's HOST:PORT, or auto. Default: RAY_ADDRESS, or else a private Ray.")
]
PatternOption = Annotated[
    str | None,
    typer.Option("--pattern", help="For other logs: a regular expression with the groups step, and loss or rate."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else, on stdout.")]


def load_resolved_job(job: str, overrides: list[str] | None, address: str | None) -> "ResolvedJob":
    from raydp.driver.resolved_job import resolve_job
    from raydp.job.job import load_job

    return resolve_job(load_job(job, overrides or ()), address)


@contextlib.contextmanager
def working() -> Iterator[None]:
    """Turns known errors into a message and an exit status, and keeps stdout for the result alone.

    Ray relays whatever a replica prints, some of it from C++, so the file descriptor itself is moved.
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
    """The result, on stdout. With `--json` the lines go to stderr."""
    print("\n".join(lines), file=sys.stderr if as_json else sys.stdout, flush=True)
    if as_json:
        finite = json.loads(json.dumps(document), parse_constant=lambda _: None)  # NaN and infinity become null
        print(json.dumps(finite, indent=2), flush=True)
