"""Memory and time per trial, early and late in a sweep of 200 trials."""

import contextlib
import os
import subprocess
import tempfile
import time

import psutil

from tests.helpers import TOY, command


def main() -> None:
    seeds = ",".join(map(str, range(100)))
    words = command(
        "sweep", "lenet", "--address", "local", f"workload={TOY}", "batch_size=16", "lr=0.1", f"seed={seeds}"
    )
    folder = tempfile.TemporaryDirectory()
    environment = os.environ | {"RAYDP_HOME": folder.name, "MLFLOW_TRACKING_URI": ""}
    driver = psutil.Popen(words, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    marks = {}
    for line in driver.stderr:
        for trial in (20, 60, 156, 196):
            if line.startswith(f"[{trial}/200]"):
                replicas = []
                for child in driver.children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        replicas += [child.memory_info().rss] if "Replica" in " ".join(child.cmdline()) else []
                marks[trial] = time.monotonic(), driver.memory_info().rss, max(replicas)
    assert driver.wait() == 0
    for first, last in ((20, 60), (156, 196)):
        ended, own, replica = marks[last]
        print(
            f"trials {first}–{last}: {(ended - marks[first][0]) / (last - first):.2f} s each, "
            f"driver {own / 2**20:.0f} MiB, largest replica {replica / 2**20:.0f} MiB"
        )


if __name__ == "__main__":
    main()
