"""Tries out the store for `raydp doctor`."""

import contextlib
from importlib import metadata

from mlflow.exceptions import MlflowException
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request

from raydp.core.errors import InputError
from raydp.tracking.experiments import chosen_experiment
from raydp.tracking.location import is_http, is_local, tracking_uri
from raydp.tracking.ownership import USER_TAG
from raydp.tracking.store import Store

_PROBE = "raydp doctor"


def version_in_words(store: Store) -> str:
    """Returns which MLflow the store is, and what that means for a sweep."""
    if is_local(store.uri):  # it has been opened, so its tables are the right ones
        return f"{store.uri} suits MLflow {metadata.version('mlflow')}"
    version = store.with_retry(_server_version) if is_http(store.uri) else None
    if not version:
        return f"{store.uri} answers, and does not tell its version"
    note = ", so models are stored as plain artifacts" if version.startswith(("1.", "2.")) else ""
    return f"{store.uri} runs MLflow {version}{note}"


def _server_version() -> str | None:
    answer = http_request(get_default_host_creds(tracking_uri()), "/version", "GET")
    return str(answer.text.strip()[:40]) if answer.ok and answer.text[:1].isdigit() else None


def rights_in_words(store: Store, job_name: str | None) -> str:
    """Makes a run as a sweep would, and deletes it. It raises `InputError` if the user may not."""
    if store.me.holds_store:
        return "the store is your own"
    client, experiment = store.client, chosen_experiment(store, job_name or f"{_PROBE} ({store.me.user})")
    tags = {USER_TAG: store.me.user}
    run = store.with_retry(lambda: client.create_run(experiment.experiment_id, tags=tags, run_name=_PROBE))
    try:
        store.with_retry(lambda: client.log_text(run.info.run_id, _PROBE, "probe.txt"))
        if store.artifact(run, "probe.txt") != _PROBE.encode():
            raise InputError(f"A file that was stored in {run.info.artifact_uri} could not be read back.")
    finally:
        with contextlib.suppress(MlflowException):  # deleting takes a right that a sweep does not need
            client.set_terminated(run.info.run_id)
            client.delete_run(run.info.run_id)
    return f"{store.me.user} can store runs and files in the experiment {experiment.name}"
