"""Wrote the files in this folder. It uses that commit's internals, so it runs only with that commit on PYTHONPATH.

Usage: python write.py SCRATCH_FOLDER
"""

import dataclasses
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import ray
from raydp.driver.plan import make_plan
from raydp.events import Progress, Started, Timed
from raydp.observations import Observed, Row, Timing
from raydp.records import Brief, Evaluation, Seat, Speed, Trial, TrialRecord
from raydp.settings import Settings

import raydp
from raydp.cluster.connection import loopback_only
from raydp.driver import checkpoints, trial
from raydp.job.job import as_spec
from raydp.tracking import outbox
from raydp.tracking.store import Store, encode
from raydp.workloads.archives import Archive, load_archive

HERE, SCRATCH = Path(__file__).parent, Path(sys.argv[1])
PROJECT, HOME = SCRATCH / "project", SCRATCH / "home"
sys.path.append(str(HERE.parent))
import surface  # noqa: E402

EVERY_SETTING = {
    **{"args": {"width": 4}, "data": "mnist", "train_samples": 100, "test_samples": 20, "loader_workers": 3},
    **{"accelerator": "cuda", "devices": 2, "cpus_per_device": 4, "devices_per_node": 1, "share_devices": True},
    **{"collective": "gloo", "env": {"A": "b"}, "batch_size": 10, "batch_per_device": 5, "micro_batch": 2, "lr": 0.5},
    **{"lr_scaling": "sqrt", "base_batch_size": 40, "warmup_epochs": 0.25, "schedule": "step", "optimizer": "adam"},
    **{"momentum": 0.75, "nesterov": True, "weight_decay": 0.125, "grad_clip": 1.5, "precision": "bf16"},
    **{"deterministic": True, "compile": True, "epochs": 6, "max_steps": 55, "seed": 7, "evals_per_epoch": 8},
    **{"target_accuracy": 0.9, "stop_at_target": True, "price_per_device_hour": 2.5, "checkpoint_seconds": 11.0},
    **{"timeout_seconds": 12.0, "max_restarts": 9},
}


def every_field():
    """Writes a file of each kind in which no field has its default."""
    seat, evaluation = Seat("node-1", "10.0.0.1", "abc", "A100", 4, 64), Evaluation(10, {"test_score": 0.5}, 0.25)
    started = Started(100, 20, 10, 55, 67, 268, True, False, False, "lazy", True, 4, ("A note.",), 30)
    speed = Speed(50.0, 2.0, (1.5, 2.5), (1.75, 2.25), 0.5, ({"data": 3.0},), 0, 1.25, (49.0, 51.0), ((268, 1.0),))
    record = TrialRecord(
        *(Trial("0123456789abcdef", "a name", Settings(**EVERY_SETTING), True), "pruned", "a reason", started, (seat,)),
        *(12, (evaluation,), speed, 8.5, 1024, 3, 2, ("uneven",), {"torch": "2.14.1"}, ("one", "two")),
    )
    brief = Brief(
        *("a job", "model.py:build", "digest", {"lr": [0.1, 1]}, {"lr": True}, 0.9, 2.5, "cost_to_target"),
        *(("job.yaml", "seed=1"), {"epochs": 2}, ("one", "two"), True),
    )
    observed = Observed(
        *("a log", "nccl-tests", 4, {1: 2.5}, {1: 0, 2: 10}, {1: 90.0}, "tokens/s", True),
        (Row(8, 2, "float", "sum", Timing(1.5, 2.5, 3.5, 0), Timing(4.5, 5.5, 6.5, 1)),),
        *("all_reduce", {"wer": {1: 0.25}}, {"latency_us": 1.5}, {"nodes": "2"}, ("derived",), ("A note.",), "wrong"),
    )
    history = trial.History(
        *(12, (Progress(10, (0.5, None), (0.1, 0.2)),), (Timed(10, (0.5, 0.25), (10, 9), (False, True), ((1.0,),)),)),
        *(11, (evaluation,), (seat,), True, True, 8.5, 2),
    )
    notes = json.dumps(trial._histories().dump_python(history)).encode()
    box = outbox.Outbox("every-field")
    box.put(
        outbox.Update(
            *("key", "a name", {"lr": "0.1"}, {"status": "finished"}, [("train_loss", 0.5, 3)], {"speedup": 2.0}),
            *("FINISHED", {"derived_from": ["one"]}, ["time_to_target"], 1234),
        )
    )
    files = {"trial.json": encode(record), "sweep.json": encode(brief), "observed.json": encode(observed)}
    files["step.ckpt"] = checkpoints.encode(checkpoints.Checkpoint(12, notes, b"the state"))
    files["outbox.json"] = next(box.folder.glob("*.json")).read_bytes()
    shutil.rmtree(box.folder)
    (HERE / "every-field").mkdir(exist_ok=True)
    for name, content in files.items():
        (HERE / "every-field" / name).write_bytes(content)


def trial_keys():
    """Returns jobs that between them change every setting, each with its trials' keys and their timings' keys."""
    needs = {
        **{"lr_scaling": {"base_batch_size": 40}, "nesterov": {"momentum": 0.5}},
        **{"stop_at_target": {"target_accuracy": 0.9}, "args": {"workload": "model.py:build"}},
    }
    jobs = [{"workload": "lenet", name: value, **needs.get(name, {})} for name, value in EVERY_SETTING.items()]
    jobs += [{"workload": name} for name in ("lenet", "resnet18", "resnet50", "model.py:build", "summed.py:build")]
    jobs += [
        {"workload": "lenet", "env": {"HF_TOKEN": "secret"}},
        {"workload": "lenet", "sweep": {"env.HF_TOKEN": ["one", "two"]}},
        {"workload": "lenet", "sweep": {"max_restarts": [1, 2], "devices": [1, 2]}},
        {"workload": "resnet18", "sweep": {"args.dropout": [0, 0.5], "seed": [0, 1]}},
    ]
    plans = [make_plan(as_spec(raydp.Job(**job))) for job in jobs]
    return [
        {
            "job": job,
            "trials": [[kind(each).key, kind(each).name] for each in plan.grid for kind in (plan.trial, plan.timing)],
        }
        for job, plan in zip(jobs, plans, strict=True)
    ]


def run(words, **variables):
    command = [sys.executable, "-m", "raydp", *words.split(), "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables)


def printed(words, **variables):
    return json.loads(run(words, **variables).communicate()[0])


def kill_in_the_second_trial():
    """Kills the driver at step 15 of 30, with the database locked so that updates are left in the outbox."""
    import sqlite3

    steps = PROJECT / "steps.log"
    steps.write_text("")
    (PROJECT / "hang").write_text("46")
    driver = run("sweep killed.yaml")
    while not steps.read_text():
        time.sleep(0.001)
    with sqlite3.connect(HOME / "mlflow.db", timeout=60) as database:
        database.execute("BEGIN EXCLUSIVE")
        while len(steps.read_text().splitlines()) < 46:
            time.sleep(0.1)
        time.sleep(3)
        driver.kill()
        driver.wait()
    (PROJECT / "hang").unlink()


def losses(result):
    client = Store().client
    histories = (client.get_metric_history(each["run_id"], "train_loss") for each in result["trials"])
    return [[point.value for point in sorted(history, key=lambda point: point.step)] for history in histories]


def ray_train():
    result = raydp.torch_trainer(raydp.Job.load("one.yaml", f"storage={SCRATCH}/train")).fit()
    for checkpoint, metrics in result.best_checkpoints:
        shutil.copytree(checkpoint.path, HERE / "ray-train" / f"step-{metrics['step']}", dirs_exist_ok=True)
    return result.metrics


def data_cache():
    (SCRATCH / "numbers").write_bytes(b"1")
    arrays = tuple(np.arange(4, dtype=kind) + n for n, kind in enumerate([np.uint8, np.int64] * 2))
    load_archive(Archive("tiny", {"numbers": hashlib.md5(b"1").hexdigest()}, lambda _: arrays, "", ()), SCRATCH)


def main():
    shutil.copytree(HERE / "project", PROJECT)
    os.chdir(PROJECT)
    os.environ["RAYDP_HOME"] = str(HOME)
    every_field()
    data_cache()
    expected = {"flags": surface.flags(), "python": surface.python_api(), "trial_keys": trial_keys()}
    expected["defaults"] = dataclasses.asdict(Settings())
    with loopback_only():
        os.environ["RAY_ADDRESS"] = ray.init("local", num_cpus=2).address_info["gcs_address"]
    outputs = {name: printed(words) for name, words in surface.COMMANDS.items()}
    expected["json_keys"] = {name: sorted(surface.key_paths(each)) for name, each in outputs.items()}
    expected["mlflow"] = sorted(surface.names_in_mlflow(Store().client, outputs["sweep"]["sweep_id"]))
    expected["reports"] = {name: printed(f"report {name}") for name in ("grid", "factored", "search")}
    expected["imported"] = [*outputs["import"]["runs"], *outputs["allreduce"]["runs"]]
    expected["ray_train"] = ray_train()

    # What these sweeps give when nothing stops them, in a home that is not kept.
    os.environ["RAYDP_HOME"] = str(SCRATCH / "other")
    expected["killed_losses"] = losses(printed("sweep killed.yaml"))
    os.environ["RAYDP_HOME"] = str(HOME)
    shutil.copytree(HOME, SCRATCH / "copy")
    longer = printed("sweep search.yaml search.trials=8 --resume", RAYDP_HOME=str(SCRATCH / "copy"))
    expected["search_rates"] = [each["params"]["lr"] for each in longer["trials"]]

    kill_in_the_second_trial()
    with tarfile.open(HERE / "home.tar.xz", "w:xz") as archive:
        archive.add(HOME, ".", filter=lambda each: None if "/reports" in each.name else each)
    (HERE / "expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
