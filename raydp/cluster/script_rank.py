"""One running rank of a script: its process, its output, and the messages of the probe inside it."""

import bisect
import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from array import array
from pathlib import Path
from typing import Any

from raydp.cluster import guardian
from raydp.cluster.nccl_network import NcclLog
from raydp.cluster.script_messages import Exit, Launch, RankReport, RankResult, Whereabouts
from raydp.cluster.script_mlflow import DATABASE_FILE, logged_by_script, logged_values
from raydp.cluster.script_output import ScriptOutput
from raydp.core.secrets import secrets_in, without_secrets
from raydp.probe import channel
from raydp.training.contention import Usage, core_usage, lost_seconds

STACK_FRAMES = 8
MAX_NCCL_LOG = 2**20  # characters, from its end
_PROBE = Path(channel.__file__).parent


class ScriptRank:
    """Starts the rank. Its files are in a folder under `session`, which `end` removes."""

    def __init__(self, launch: Launch, session: str) -> None:
        self._folder = folder = Path(tempfile.mkdtemp(prefix="raydp-rank-", dir=session))
        own_store = {"MLFLOW_TRACKING_URI": f"sqlite:///{folder / DATABASE_FILE}"}
        variables = {
            name: value for name, value in (os.environ | own_store | launch.variables).items() if value is not None
        }
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, (str(_PROBE / "startup"), variables.get("PYTHONPATH"))))
        variables[channel.FOLDER_VARIABLE] = str(folder)
        self._nccl_log = NcclLog(folder, "nccl", variables)
        variables |= self._nccl_log.variables
        self._secrets = {*launch.secrets, *secrets_in(variables | {"PWD": None})}  # the shell's folder, and no password
        self._output = ScriptOutput(folder / channel.OUTPUT_FILE, launch.metric, self._secrets)
        self._output.path.touch()
        (folder / channel.MESSAGES_FILE).touch()
        self._messages, self._partial = (folder / channel.MESSAGES_FILE).open("rb"), b""
        self._control = channel.open_control(str(folder))
        self._control.limit = self._max_steps = launch.max_steps or channel.NO_LIMIT
        self._facts: dict[str, Any] = {"launched_at": time.time()}
        self._metric, self._step_ends, self._activity = launch.metric, array("d"), (0, 0, 0)
        self._usage: Usage = {}
        self._exit: Exit | None = None

        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._guardian = subprocess.Popen([sys.executable, "-P", guardian.__file__], **pipes)
        assert self._guardian.stdin and self._guardian.stdout
        self._lifeline, self._statuses = self._guardian.stdin, self._guardian.stdout
        request = {"args": [sys.executable, "-u", *launch.words], "cwd": launch.folder, "env": variables}
        self._lifeline.write(json.dumps(request | {"output": str(self._output.path)}).encode() + b"\n")
        self._pid = int(self._statuses.readline())
        self._guardian.wait()

    def report(self, wait: float) -> RankReport:
        """Waits for up to `wait` seconds, or until the rank exits, and returns what it has done since the last call."""
        if not self._exit and select.select([self._statuses], [], [], wait)[0]:
            status, at = self._statuses.readline().split() or (-signal.SIGKILL, time.time())
            self._exit = Exit(status=int(status), at=float(at), last_lines=self._output.last_lines())
        *lines, self._partial = (self._partial + self._messages.read()).split(b"\n")
        steps, values = [], []
        for kind, content in map(json.loads, lines):
            if kind == "steps":
                steps += content["steps"]
                self._step_ends.extend(step["ended_at"] for step in content["steps"])
            elif kind == "output":
                values.append((content["step"], self._output.value_before(content["size"])))
            else:
                self._facts |= content
        before, self._activity = self._activity, (self._output.size, self._control.activity, self._control.done)
        return RankReport(
            steps=steps,
            values=[(step, value) for step, value in values if value is not None],
            facts=self._facts,
            active=before != self._activity,
            lost_seconds=self._lost_seconds(),
            exit=self._exit,
        )

    def hold(self) -> int:
        """Keeps the rank from beginning another step, and returns the last one that it may have begun."""
        self._control.limit = channel.HOLD
        return int(self._control.begun)

    def stop_after(self, step: int) -> None:
        """Lets a rank that is being held go on, up to `step`."""
        self._control.limit = min(step, self._max_steps or step)

    def whereabouts(self) -> Whereabouts:
        """Returns where the rank is. Use it only on one that is about to be ended."""
        with contextlib.suppress(ProcessLookupError):
            if not self._exit:
                os.kill(self._pid, signal.SIGUSR2)
        time.sleep(0.3)
        path = self._folder / channel.STACKS_FILE
        frames = path.read_text(errors="replace").splitlines()[1:] if path.exists() else []
        own = [frame for frame in frames if str(_PROBE) not in frame and "torch/nn/modules/module.py" not in frame]
        stack = "\n".join(["It was here, with the latest call first:", *own[:STACK_FRAMES]]) if own else ""
        lines = self._output.last_lines()
        text = "\n".join(filter(None, (lines and f"Its last lines were:\n{lines}", stack)))
        return Whereabouts(waiting=bool(self._control.waiting or self._exit), step=self._control.begun, text=text)

    def end(self) -> RankResult:
        """Ends all of the rank's processes, and returns what they have left."""
        with contextlib.suppress(BrokenPipeError), self._lifeline:
            self._lifeline.write(b"\n")
        report, steps = self.report(wait=60), self._control.done
        if (value := self._output.value_before(self._output.size)) is not None:
            report.values.append((steps, value))
        logged = logged_by_script(self._folder, self._secrets)
        if self._metric and not self._output.metric_line:  # then it may have gone to MLflow alone
            timed = logged_values(self._folder, self._metric.name)
            report.values.extend({bisect.bisect(self._step_ends, at): value for at, value in timed}.items())
        result = RankResult(
            report=report,
            steps=steps,
            output=self._output.kept(),
            names_seen=tuple(
                dict.fromkeys((*self._output.names_seen(), *(name for name, _, _ in logged.points[-30:])))
            ),
            metric_line=self._output.metric_line,
            logged=logged,
            nccl_log=without_secrets(self._nccl_log.text()[-MAX_NCCL_LOG:], self._secrets).encode(),
            network=self._nccl_log.network(),
        )
        self._messages.close()
        self._statuses.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        return result

    def _lost_seconds(self) -> float:
        """Returns for how long other work has kept the rank off its core since the last call, once it trains."""
        if self._exit or not self._control.done:
            return 0.0
        workers: list[int] = []
        with contextlib.suppress(OSError):
            workers += map(int, Path(f"/proc/{self._pid}/task/{self._pid}/children").read_text().split())
        before, self._usage = self._usage, core_usage([self._pid, *workers])
        return lost_seconds(before, self._usage) if before else 0.0
