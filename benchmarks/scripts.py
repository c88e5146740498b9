"""Users' scripts: raydp's throughput beside each script's own clock, and what the probe adds to a step."""

import os
import shlex
import tempfile
from pathlib import Path

from benchmarks.measuring import accelerator, row, sweep
from tests.support.libraries import CASES, FAULTS, SCRIPTS, named_faults, own_clock

LONGER = {"nanoGPT": "--width 256 --steps 300"}


def throughput() -> None:
    from mlflow import MlflowClient

    os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
    for name, case in CASES.items():
        keys = case.keys(LONGER.get(name, "--width 512 --epochs 6"))
        with tempfile.TemporaryDirectory() as home:
            words = [f"{key}={keys[key]}" for key in ("metric", "lr", "batch_size")]
            on = accelerator(1)
            devices = "devices=1,2" if accelerator(2) == on else "devices=1"
            result = sweep(devices, *words, on=on, home=Path(home), script=shlex.split(keys["command"]))
            client = MlflowClient(result["tracking_uri"])
            for trial in result["trials"]:
                output = Path(client.download_artifacts(trial["run_id"], "output/rank-0.log", home)).read_text()
                own, ours = own_clock(output)[1], trial["metrics"]["samples_per_sec"]
                row(name, trial["params"]["devices"], f"{own:,.0f}", f"{ours:,.0f}", f"{ours / own:.3f}")
            if faults := named_faults(result["answer"]):
                row(name, "", "", "", f"falsely named: {', '.join(sorted(faults))}")


def planted_faults() -> None:
    for fault in ("", *FAULTS):
        script = [
            str(SCRIPTS / "plain_ddp.py"),
            "--batch={batch_per_device}",
            "--lr={lr}",
            "--samples=400",
            f"--faults={fault}",
        ]
        devices = "devices=1,2" if fault == "own_shuffle" else "devices=2"
        result = sweep(devices, "metric=val acc", "batch_size=8", "lr=0.05", script=script)
        row(fault or "none", ", ".join(sorted(named_faults(result["answer"]))) or "none")
