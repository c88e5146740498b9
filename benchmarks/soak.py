"""Seeded random faults in running sweeps. Each sweep has to end exactly like an undisturbed one."""

import argparse
import contextlib
import itertools
import os
import random
import signal
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

import psutil

from raydp.core.offline import stop_calls_home
from tests.support.helpers import TOY, history, until
from tests.support.nodes import Nodes
from tests.support.servers import MlflowServer, Running

FAULTS = ("kill a replica", "stop a replica", "kill a node", "kill the driver", "stop MLflow")
JOB = ["sweep", "lenet", f"workload={TOY}", "batch_size=16", "epochs=8", "momentum=0.9", "schedule=cosine"]
JOB += ["args.dropout=0.2", "args.batch_norm=true", "checkpoint_seconds=0.2", "timeout_seconds=8", "max_restarts=99"]


class Soak:
    def __init__(self, folder: Path, nodes: Nodes, server: MlflowServer, seed: int) -> None:
        self.folder, self.nodes, self.server = folder, nodes, server
        self.random, self.injected = random.Random(seed), Counter()

    def disturbed_sweep(self, name: str, faults: list[str]) -> dict:
        clock = self.folder / name
        clock.touch()
        words = [*JOB, f"name={name}", "args.slow_forward=0.03", f"args.clock={clock}"]
        running = Running(*words)
        while faults and (replica := self.training_replica(running, clock)):
            fault = faults.pop()
            self.injected[fault] += 1
            print(f"{name}: {fault}", flush=True)
            if fault == "kill the driver":
                running.process.kill()
                running.process.wait()
                running = Running(*words, "--resume")
            else:
                self.inject(fault, replica)
        return running.result()

    def training_replica(self, running: Running, clock: Path) -> psutil.Process | None:
        """Lets training run for a random while. None if the sweep ends first."""
        while running.process.poll() is None:
            time.sleep(0.3)
            target = len(clock.read_text().splitlines()) + self.random.randint(3, 30)
            until(
                lambda target=target: (
                    len(clock.read_text().splitlines()) >= target or running.process.poll() is not None
                )
            )
            with contextlib.suppress(psutil.NoSuchProcess):
                replica = psutil.Process(int(self.random.choice(clock.read_text().splitlines()[-2:]).split()[1]))
                if running.process.poll() is None and any(each.pid == self.nodes.pid for each in replica.parents()):
                    return replica
        return None

    def inject(self, fault: str, replica: psutil.Process) -> None:
        if fault == "stop MLflow":
            self.server.close()
            self.server.start()
        elif fault == "kill a node":
            raylet = " ".join(next(each for each in replica.parents() if each.name() == "raylet").cmdline())
            self.nodes.kill(next(node for node in self.nodes.ids if node in raylet))
            self.nodes.add()
        else:
            replica.send_signal(signal.SIGKILL if fault == "kill a replica" else signal.SIGSTOP)


def losses(result: dict) -> list[dict[int, float]]:
    """Of each trial, after checking that it has one run and that all runs have ended."""
    from mlflow import MlflowClient

    client = MlflowClient()
    runs = client.search_runs([client.get_run(result["sweep_id"]).info.experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * (len(result["trials"]) + 1), runs
    return [history(client, trial["run_id"]) for trial in result["trials"]]


def strays(mark: str, word: str = "") -> list[psutil.Process]:
    found = psutil.process_iter(["environ", "cmdline"])
    ours = (each for each in found if (each.info["environ"] or {}).get("SOAK") == mark)
    return [each for each in ours if word in " ".join(each.info["cmdline"] or ())]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    stop_calls_home()
    mark, shared_memory = uuid.uuid4().hex, set(Path("/dev/shm").iterdir())
    # Ray's workers overwrite their environment block with their title, unless told not to.
    os.environ |= {"SOAK": mark, "SPT_NOENV": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    faults = random.Random(options.seed).choices(FAULTS, k=options.faults)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        nodes = stack.enter_context(contextlib.closing(Nodes(2)))
        server = stack.enter_context(contextlib.closing(MlflowServer(folder)))
        os.environ |= {"RAYDP_HOME": f"{folder}/home", "RAY_ADDRESS": nodes.address, "MLFLOW_TRACKING_URI": server.uri}
        expected = losses(Running(*JOB, "name=undisturbed").result())
        soak = Soak(Path(folder), nodes, server, options.seed)
        for sweeps in itertools.count(1):
            assert losses(soak.disturbed_sweep(f"soak-{sweeps}", faults)) == expected
            until(lambda: not strays(mark, "ray::Replica"), 30)
            if not faults:
                break
    until(lambda: not strays(mark), 90)
    assert set(Path("/dev/shm").iterdir()) <= shared_memory
    print(f"{sweeps} sweeps of {len(expected)} trials ended like the undisturbed one, through {dict(soak.injected)}")


if __name__ == "__main__":
    main()
