"""Tells whose sweep a run is, and whether its driver is alive. A sweep's tags say who last claimed it."""

import getpass
import os
import socket
import time
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from mlflow.entities import Run
from mlflow.utils.credentials import MlflowCreds, read_mlflow_creds

from raydp.core.home import home
from raydp.core.slurm import SlurmJob, slurm_job
from raydp.tracking.location import is_http, is_in_home

USER_TAG = "mlflow.user"
OWNER_TAG = "raydp.user"  # the same, as a managed service may put its own name for the user in `USER_TAG`
HOME_TAG = "raydp.home"
FOLDER_TAG = "raydp.folder"
HOST_TAG = "raydp.host"
SLURM_TAG = "raydp.slurm"
HEARTBEAT_TAG = "raydp.heartbeat"
SILENT_SECONDS = 180


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Who runs this command, and where. Sweeps of the first releases have only the tags of the home and heartbeat."""

    user: str
    home: str  # the home's id, which its copies have too
    folder: str  # the inode of the file with that id, which a copy does not have, and a network mount does
    host: str
    slurm_job: SlurmJob | None
    holds_store: bool  # the store is in the home, and so is no one else's

    @classmethod
    def current(cls, uri: str) -> "Identity":
        """Returns this process's identity in the store at `uri`."""
        file = home() / "id"
        home_id, folder = (file.read_text(), str(file.stat().st_ino)) if file.exists() else ("", "")
        return cls(
            user=_user_name(uri),
            home=home_id,
            folder=folder,
            host=socket.gethostname(),
            slurm_job=slurm_job(),
            holds_store=is_in_home(uri),
        )

    def claim(self) -> dict[str, str]:
        """Returns the tags that mark a sweep as being run by this process."""
        tags = {SLURM_TAG: self.slurm_job.start if self.slurm_job else "none", HEARTBEAT_TAG: str(int(time.time()))}
        return self._place() | tags

    def owns(self, sweep: Run) -> bool:
        """Returns whether this user started the sweep."""
        tags = sweep.data.tags
        is_ours = tags[OWNER_TAG] == self.user if OWNER_TAG in tags else tags.get(HOME_TAG) == self.home
        return bool(self.holds_store or is_ours)

    def has_claim(self, sweep: Run) -> bool:
        """Returns whether the sweep was last claimed from this very folder and host."""
        return all(sweep.data.tags.get(tag, value) == value for tag, value in self._place().items())

    def shares_folder_with(self, sweep: Run) -> bool:
        """Returns whether the sweep was last claimed from this very folder, on whatever host."""
        return (sweep.data.tags.get(HOME_TAG), sweep.data.tags.get(FOLDER_TAG)) == (self.home, self.folder)

    def was_requeued_from(self, sweep: Run) -> bool:
        """Returns whether an earlier start of this SLURM job last claimed the sweep."""
        return bool(self.slurm_job and self.slurm_job.began_before(sweep.data.tags.get(SLURM_TAG, "")))

    def is_driven_elsewhere(self, sweep: Run) -> bool:
        """Returns whether a driver in another place is running the sweep, going by its heartbeat.

        Between drivers in the same place, the outbox's file lock decides instead.
        """
        silent = time.time() - int(sweep.data.tags.get(HEARTBEAT_TAG, 0))
        seems_alive = sweep.info.status == "RUNNING" and silent < SILENT_SECONDS
        return bool(seems_alive and not self.has_claim(sweep) and not self.was_requeued_from(sweep))

    def has_latest_outbox(self, sweep: Run) -> bool:
        """Returns whether what waits for the sweep in this home is newer than what the store has.

        It is not if another home has resumed the sweep, or if this home is a copy and the original has ended the sweep.
        """
        tags = sweep.data.tags
        is_copy = tags.get(FOLDER_TAG, self.folder) != self.folder and not self.holds_store
        return bool(tags.get(HOME_TAG, self.home) == self.home and (sweep.info.status == "RUNNING" or not is_copy))

    def _place(self) -> dict[str, str]:
        return {HOME_TAG: self.home, FOLDER_TAG: self.folder, HOST_TAG: self.host}


def owner_of(sweep: Run) -> str:
    """Returns the name of the user who started the sweep, for a message."""
    return str(sweep.data.tags.get(OWNER_TAG, "an unknown user"))


def _user_name(uri: str) -> str:
    """Returns the name with which MLflow logs in, or else the name of the account on this machine."""
    login = read_mlflow_creds()
    if is_http(uri) and (in_uri := urlsplit(uri)).password:
        login = MlflowCreds(unquote(in_uri.username or ""), unquote(in_uri.password or ""))
    if login.username and login.username != login.password:  # some services take one token as both
        return str(login.username)
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under a number that has no name
        return str(os.getuid())
