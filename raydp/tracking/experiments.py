"""Chooses the experiment that new runs go to, and makes sure that the user may write to it."""

import os
import uuid
from pathlib import Path

from mlflow.entities import Experiment
from mlflow.exceptions import MlflowException

from raydp.core.errors import InputError
from raydp.core.formats import VERSIONS
from raydp.core.home import home
from raydp.core.records import TrialRecord
from raydp.tracking.location import is_local
from raydp.tracking.refusals import FORBIDDEN, http_status, summary
from raydp.tracking.store import FORMAT_TAG, Store

NAME_VARIABLE = "MLFLOW_EXPERIMENT_NAME"
ID_VARIABLE = "MLFLOW_EXPERIMENT_ID"


def chosen_experiment(store: Store, default_name: str) -> Experiment:
    """Returns the experiment that MLflow's environment variables name, or else the one with the default name."""
    name, wanted_id = os.environ.get(NAME_VARIABLE), os.environ.get(ID_VARIABLE)
    # `mlflow.set_experiment` exports an id of MLflow's own default store, which is not raydp's.
    if not (wanted_id and os.environ.get("MLFLOW_TRACKING_URI")):
        return named_experiment(store, name or default_name)

    def find() -> Experiment:
        try:
            return store.client.get_experiment(wanted_id)
        except MlflowException as error:
            if http_status(error) not in (400, FORBIDDEN, 404):
                raise
            raise InputError(f"{ID_VARIABLE}: {store.uri} shows you no experiment with the id {wanted_id}.") from None

    found = store.with_retry(find)
    if name and name != found.name:
        raise InputError(f"{ID_VARIABLE} is the id of {found.name}, but {NAME_VARIABLE} is {name}. Unset one of them.")
    return named_experiment(store, found.name)


def named_experiment(store: Store, name: str) -> Experiment:
    """Returns the experiment with that name, which it creates if there is none. It raises unless it is writable."""

    def open_it() -> Experiment:
        try:
            found = store.client.get_experiment_by_name(name) or _create(store, name)
            if found.lifecycle_stage != "active":
                raise InputError(f"name: the experiment {name} was deleted in MLflow. Restore it, or use another name.")
            # Only a write shows the user's rights on every kind of server.
            store.client.set_experiment_tag(found.experiment_id, FORMAT_TAG, str(VERSIONS[TrialRecord]))
        except MlflowException as error:
            if http_status(error) == FORBIDDEN:
                raise InputError(
                    f"{store.me.user} may not write to the experiment {name} in {store.uri}. Ask its owner for the "
                    f"right to edit it, or choose one of your own: export {NAME_VARIABLE}=NAME."
                ) from None
            if error.error_code == "INVALID_PARAMETER_VALUE":
                raise InputError(
                    f"{store.uri} does not take {name} as an experiment's name: {summary(error, 400)}\n"
                    f"Set {NAME_VARIABLE} to one that it takes. On Databricks, that is a path such as /Users/YOU/raydp."
                ) from None
            raise
        return found

    return store.with_retry(open_it)


def _create(store: Store, name: str) -> Experiment:
    try:
        return store.client.get_experiment(store.client.create_experiment(name, _artifact_location(store)))
    except MlflowException:
        if found := store.client.get_experiment_by_name(name):  # another command has just made it
            return found
        raise


def _artifact_location(store: Store) -> str | None:
    """Returns where a new experiment keeps its files. A server has its own place, and a database would use ./mlruns."""
    if not is_local(store.uri):
        return None
    shared = None if store.me.holds_store else os.environ.get("MLFLOW_DEFAULT_ARTIFACT_ROOT")
    root = shared or str(home() / "artifacts")
    root = root if "://" in root else Path(root).absolute().as_uri()
    return f"{root.rstrip('/')}/{uuid.uuid4().hex[:12]}"
