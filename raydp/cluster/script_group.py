"""Runs all the ranks of one attempt at a script, and finds the rank that caused a failure or a hang."""

import re
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from raydp.cluster.replica_group import GRACE_SECONDS, ReplicaGroup
from raydp.cluster.script_host import ScriptHost
from raydp.cluster.script_messages import Exit, Launch, RankReport, RankResult
from raydp.cluster.torchrun import rank_variables
from raydp.core.command import secrets_of_command
from raydp.core.secrets import secrets_in
from raydp.core.spec import Script, TrialSpec

T = TypeVar("T")

# What a rank prints when it fails only because another one has.
_LOST_A_PEER = re.compile(
    r"closed by peer|reset by peer|Broken pipe|remote process exited|ncclRemoteError|Failed to recv|DistNetworkError"
)
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemoryError|MemoryError|can't allocate memory")


class ScriptGroup:
    """The ranks of one attempt, on the actors of `group`. Their files go to `folder`, on each node."""

    def __init__(self, group: ReplicaGroup, folder: Path) -> None:
        self._group, self._folder, self.output_dir = group, folder, folder / "output"
        self._active_at = time.monotonic()
        self._failed_at: float | None = None
        self.changed_originals: list[str] = []  # outside the working copies; `end` finds them

    def start(self, spec: TrialSpec, script: Script, max_steps: int | None) -> None:
        """Makes a working copy of the script's folder on each node, and starts every rank in it."""
        ranks, output_dir, files = self._group.ranks, self.output_dir, script.folder
        nodes = [info.node_id for info in ranks]
        copies = [self._folder / f"node-{list(dict.fromkeys(nodes)).index(node)}" for node in nodes]
        to_make = [copy if nodes.index(nodes[rank]) == rank else None for rank, copy in enumerate(copies)]
        gpus, ports = zip(*self._each(lambda host, rank: host.prepare(files, to_make[rank], output_dir)), strict=True)
        settings = spec.settings
        words = settings.command_words(nodes=len(set(nodes)), output_dir=str(output_dir))
        launches = [
            Launch(
                words=[files.script or words[0], *words[1:]],
                folder=str(copy / files.start),
                variables=variables,
                metric=script.metric,
                max_steps=max_steps,
                secrets=[*secrets_in(settings.args), *secrets_of_command(settings.command or "")],
            )
            for copy, variables in zip(copies, rank_variables(settings, ranks, gpus, ports[0], spec.key), strict=True)
        ]
        self._each(lambda host, rank: host.start(launches[rank]))
        self._active_at = time.monotonic()

    def reports(self, wait: float) -> list[RankReport]:
        """Waits for up to `wait` seconds, and returns what each rank has done."""
        reports = self._all(lambda host: host.rank.report(wait))
        if any(report.active for report in reports):
            self._active_at = time.monotonic()
        return reports

    def failure(self, reports: list[RankReport]) -> str | None:
        """Returns why the attempt has failed, or None if it has not, or if the cause has yet to show."""
        exits = {rank: report.exit for rank, report in enumerate(reports) if report.exit}
        if failed := {rank: each for rank, each in exits.items() if each.status}:
            self._failed_at = self._failed_at or time.monotonic()
            own = {rank: each for rank, each in failed.items() if not _LOST_A_PEER.search(each.last_lines)}
            if not own and len(exits) < len(reports) and time.monotonic() - self._failed_at < GRACE_SECONDS:
                return None
            suspects = own or exits  # a rank that returns early breaks its peers too
            rank = min(suspects, key=lambda rank: (suspects[rank].status != 0, suspects[rank].at))
            return f"{self._group.describe_rank(rank)} {_ending(suspects[rank])}"
        if time.monotonic() - self._active_at > self._group.timeout:
            return self._hang()
        return None

    def stop_together(self) -> None:
        """Makes all ranks stop after the same step: the last that any of them has begun."""
        step = max(1, *self._all(lambda host: host.rank.hold()))
        self._all(lambda host: host.rank.stop_after(step))

    def end(self) -> list[RankResult]:
        """Ends every rank's processes, and returns what each has left."""
        results, output_dir = self._all(lambda host: host.end()), self.output_dir
        self.changed_originals = sorted(
            {path for paths in self._all(lambda host: host.tidy(output_dir)) for path in paths}
        )
        return results

    def abandon(self) -> None:
        """Has the pool stop the actors, which ends the ranks' processes even where an actor does not answer."""
        for replica in self._group.replicas:
            replica.usable = False

    def _hang(self) -> str:
        places = self._all(lambda host: host.rank.whereabouts())
        rank = min(range(len(places)), key=lambda rank: (places[rank].waiting, places[rank].step))
        name = self._group.describe_rank(rank)
        who = f"every rank waited for the others, and {name}" if places[rank].waiting else name
        problem = f"{who} made no progress for {self._group.timeout:.0f} s. If it is only slow, raise timeout_seconds."
        return f"{problem}\n{places[rank].text}".rstrip()

    def _all(self, work: Callable[[ScriptHost], T]) -> list[T]:
        call: Any = self._group.call
        return list(call(work))

    def _each(self, work: Callable[[ScriptHost, int], T]) -> list[T]:
        stream: Any = self._group.stream
        answers = dict(stream("gloo", lambda host, peers: [(peers.rank, work(host, peers.rank))]))
        return [answers[rank] for rank in sorted(answers)]


def _ending(ended: Exit) -> str:
    """Returns how a rank ended, with its last line first, as the table of trials shows only that."""
    how = f"exited with status {ended.status}" if ended.status else "exited while the others were still training"
    if ended.status < 0:
        how = f"was killed by {signal.Signals(-ended.status).name}"
        how += ", as happens when a node runs out of memory" if ended.status == -signal.SIGKILL else ""
    lines = [re.sub(r"^\[rank\d+\]: ?", "", line.strip()) for line in ended.last_lines.splitlines()]
    error = next((line for line in reversed(lines) if re.search(r"(Error|Exception|\berror): ", line)), None)
    if not (summary := error or (lines[-1] if lines and ended.status > 0 else None)):
        return f"{how}." + (f" Its last lines were:\n{ended.last_lines}" if lines else "")
    advice = "\nIt ran out of memory. Try a smaller batch, or more devices." if _OUT_OF_MEMORY.search(summary) else ""
    return f"{how}: {summary}" + (f"\nIts last lines were:\n{ended.last_lines}" if lines[1:] else "") + advice
