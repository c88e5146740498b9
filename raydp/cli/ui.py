"""Defines the arguments and the exit status of `raydp ui`."""

import os
import socket
import sys
from typing import Annotated

import typer

from raydp.cli.common import working
from raydp.core.errors import InputError
from raydp.core.messages import logger


def ui(port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000) -> None:
    """Serve the results in MLflow's UI, to this machine alone."""
    with working():
        from raydp.tracking.links import link, run_page
        from raydp.tracking.location import is_local, tracking_uri, ui_command

        if not is_local(uri := tracking_uri()):
            raise InputError(f"MLFLOW_TRACKING_URI names a server, which has its own UI: {uri}")
        command, environment = ui_command(port)
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError as error:
            raise InputError(f"--port: cannot listen on {port} ({error.strerror}). Choose another.") from None
        from raydp.tracking.recovery import recover
        from raydp.tracking.store import Store

        store = Store()
        recover(store)
        if latest := next(filter(store.me.owns, store.with_retry(store.sweeps)), None):
            page = run_page(latest.info.experiment_id, latest.info.run_id)
            logger.info(f"The latest sweep: {link(store.uri, page, port)}")
        logger.info(f"Serving {store.uri} at http://127.0.0.1:{port}. Ctrl-C ends it.")
    os.execve(sys.executable, command, environment)
