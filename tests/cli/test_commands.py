import json
import os
import re
import shutil
import subprocess
import sys
import uuid

import psutil
import pytest

from tests.support.helpers import ROOT, TOY, cli, command, history, until


def test_help_and_bad_jobs_import_nothing_heavy(tmp_path):
    script = (
        "import sys, raydp.cli\n"
        "dry_run = ['sweep', 'lenet', '--dry-run']\n"
        "for words in (['--help'], ['sweep', 'lenet', 'lr=fast'], dry_run, [*dry_run, 'plan=auto']):\n"
        "    raydp.cli.app(words, standalone_mode=False)\n"
        "assert not {'torch', 'ray', 'mlflow', 'numpy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"RAYDP_HOME": str(tmp_path)})


def test_bad_input_exits_2_and_starts_nothing(tmp_path):
    done = cli("sweep", "lenet", "epoch=3", "--json", RAYDP_HOME=tmp_path / "home")
    assert (done.returncode, done.stdout) == (2, "") and "Did you mean epochs?" in done.stderr
    assert "Traceback" not in done.stderr and not (tmp_path / "home").exists()


@pytest.mark.parametrize("data", ["fashion_mnist", "~nobody-at-all/data", "x" * 300], ids=len)
def test_data_that_is_not_there(data):
    done = cli("sweep", "lenet", f"data={data}")
    assert done.returncode == 2 and "neither built in nor a folder" in done.stderr


def test_dry_run():
    trials = json.loads(cli("sweep", "lenet", "--dry-run", "--json").stdout)["trials"]
    assert len(trials) == 8 and trials[1]["needs"] == "2 GPUs or 2 CPU cores"


def test_an_ascii_terminal():
    assert "\\xeb" in cli("sweep", "lenet", "name=ë", "--dry-run", PYTHONIOENCODING="ascii").stdout


def marked_processes(mark):
    return [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("TEST_MARK") == mark]


@pytest.fixture(scope="module")
def private_sweep(tmp_path_factory):
    """One sweep on a Ray of its own, with OMP_NUM_THREADS set, a workload that prints, and a trial that diverges.

    It runs with none of the variables that turn calls home off, so the product has to set them itself.
    """
    folder, mark = tmp_path_factory.mktemp("private"), uuid.uuid4().hex
    (folder / "loud.py").write_text("from tests.support.models.toy import build\nprint('from a replica')\n")
    (folder / "job.yaml").write_text("workload: loud.py:build\nbatch_size: 16\nsweep: {lr: [0.1, 1e30]}\n")
    (folder / "user").mkdir()
    (folder / "user/pytorch_lightning.py").write_text("print('Lightning, which takes seconds'); raise ImportError")
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect", "-o", folder / "trace"]
    environment = {
        name: value for name, value in os.environ.items() if not re.match("RAY_(USAGE|ENABLE)|MLFLOW|DO_NOT|GLOO", name)
    }
    environment |= {"TEST_MARK": mark, "OMP_NUM_THREADS": "8", "RAYDP_HOME": folder / "home", "HOME": folder / "user"}
    environment["PYTHONPATH"] += f"{os.pathsep}{folder}/user"
    words = command("sweep", "job.yaml", "devices=2", "share_devices=true", "accelerator=cpu", "--json")
    words = [*strace, *words] if shutil.which("strace") else words
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder, mark, done


def test_a_private_ray_from_start_to_end(private_sweep):
    folder, mark, done = private_sweep
    result = json.loads(done.stdout, parse_constant=pytest.fail)
    assert [trial["status"] for trial in result["trials"]] == ["finished", "diverged"]
    assert "from a replica" in done.stderr and "sec/epoch" in done.stderr and "\x1b" not in done.stderr
    assert [json.loads(path.read_text())["started"]["threads"] for path in folder.rglob("trial.json")] == [1, 1]
    assert {path.name for path in folder.iterdir()} <= {"loud.py", "job.yaml", "home", "trace", "user"}
    until(lambda: not marked_processes(mark), 10)


def test_saving_the_model_does_not_import_lightning(private_sweep):
    folder, _, done = private_sweep
    assert list(folder.rglob("MLmodel")) and "Lightning" not in done.stderr


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_private_ray_connects_to_loopback_alone(private_sweep):
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (private_sweep[0] / "trace").read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@pytest.mark.slow
def test_every_trial_failing_exits_1(cluster):
    done = cli(
        "sweep",
        "lenet",
        f"workload={TOY}",
        "devices=1",
        "batch_size=16",
        "args.fault=raise",
        "--json",
        RAY_ADDRESS=cluster,
    )
    result = json.loads(done.stdout)
    assert (done.returncode, result["recommendation"]) == (1, None)
    assert [trial["status"] for trial in result["trials"]] == ["failed"] * 2 and "No GPU was found" in done.stderr


@pytest.mark.parametrize(
    ("address", "message"), [("127.0.0.1:9", "no Ray cluster answers"), ("http://127.0.0.1:8265", "ray job submit")]
)
def test_a_wrong_address(address, message):
    from raydp.cluster.connection import _check_reachable
    from raydp.core.errors import InputError

    with pytest.raises(InputError, match=message):
        _check_reachable(address)


@pytest.mark.slow
def test_verify_exits_1_on_a_fault(cluster):
    done = cli("verify", "lenet", f"workload={TOY}", "batch_size=16", "args.dropout=0.5", "--json", RAY_ADDRESS=cluster)
    assert (done.returncode, json.loads(done.stdout)["equivalent"]) == (1, False) and "micro_batch=8" in done.stderr


@pytest.mark.slow
def test_the_wheel_sweeps_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("raydp_runner-*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel],
        check=True,
    )
    assert (tmp_path / "site/raydp/jobs/language_model.py").is_file()
    done = cli(
        "sweep",
        "lenet",
        "max_steps=4",
        "test_samples=100",
        "lr=0.1",
        "--json",
        cwd=tmp_path,
        PYTHONPATH=tmp_path / "site",
    )
    assert [trial["status"] for trial in json.loads(done.stdout)["trials"]] == ["finished"] * 4


@pytest.mark.slow
def test_lenet_reaches_the_published_accuracy_on_one_and_two_replicas(sweep, client):
    within_five_epochs = {"epochs": 5, "target_accuracy": 0.70, "stop_at_target": True}
    one, two = sweep(workload="lenet", batch_size=256, lr=0.2, sweep={"devices": [1, 2]}, **within_five_epochs).trials
    assert min(one.metrics["test_accuracy"], two.metrics["test_accuracy"]) >= 0.70
    first, second = (list(history(client, trial.run_id).values())[:20] for trial in (one, two))
    assert first == pytest.approx(second, abs=1e-5)
    (other,) = sweep(workload="lenet", batch_size=256, lr=0.1, epochs=2, max_steps=350).trials
    for steps, verdict in ((":", "differ"), (":100", "inconclusive")):
        done = cli("compare", two.run_id, other.run_id, "--steps", steps, "--json")
        assert json.loads(done.stdout)["loss"]["verdict"] == verdict


@pytest.mark.slow
def test_resnet18_learns(warm):
    import raydp

    (trial,) = raydp.sweep(raydp.Job.load("resnet18-quick", "train_samples=2048", "batch_size=32")).trials
    assert trial.params["devices"] == 2 and trial.metrics["test_accuracy"] > 0.70


@pytest.mark.slow
def test_resnet50_runs(warm):
    import raydp

    small = ["devices=2", "batch_per_device=2", "max_steps=3", "precision=fp32", "test_samples=4"]
    result = raydp.sweep(raydp.Job.load("resnet50", *small))
    assert result.trials[0].metrics["samples_per_sec"] > 0 and result.recommendation is None
