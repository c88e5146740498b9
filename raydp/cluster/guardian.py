"""Runs one rank of a script, and ends all of its processes when the rank exits or the actor that started it is gone.

It is a program of its own. It reads the command from the first line of stdin, takes any more input or its end as the
sign to kill, and prints the rank's process id and then its exit status.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    """Starts the rank, and returns when none of its processes is left."""
    request = json.loads(sys.stdin.readline())
    if os.fork():  # Ray kills an actor's own children along with it, and this process has to outlive the actor
        os._exit(0)
    os.setsid()
    if sys.platform == "linux":  # orphans become this process's children, even those that have left the session
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's workers block or ignore some, and children inherit that
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)

    output = os.open(path := request.pop("output"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    rank = subprocess.Popen(**request, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0)

    orphaned = threading.Event()

    def kill_when_told() -> None:
        if not os.read(0, 1):
            orphaned.set()
        rank.kill()

    threading.Thread(target=kill_when_told, daemon=True).start()
    try:
        print(rank.pid, flush=True)
        status, ended_at = rank.wait(), time.time()
    finally:
        _kill_descendants()
    if orphaned.is_set():  # nobody will read the output, whose secrets have not been hidden
        shutil.rmtree(Path(path).parent, ignore_errors=True)
    print(status, ended_at, flush=True)


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):  # the actor is gone
        main()
    os._exit(0)
