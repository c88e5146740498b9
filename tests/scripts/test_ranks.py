"""How a script's ranks start, fail and end. These scripts import no torch, so that they start at once."""

import contextlib
import json
import os
import re
from pathlib import Path

import psutil
import pytest

import raydp
from tests.support.helpers import until
from tests.support.libraries import under_torchrun
from tests.support.nodes import Nodes
from tests.support.servers import Running

VARIABLES = "import json, os; os.write(1, f'\\nvariables {json.dumps(dict(os.environ))}\\n'.encode())"
WITH_CHILDREN = """\
import os, subprocess, sys, time
rank, folder = int(os.environ["RANK"]), sys.argv[1]
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
open(f"{folder}/{os.getpid()}.pid", "w"), open(f"{folder}/{child.pid}.pid", "w")
while len(os.listdir(folder)) < 4:
    time.sleep(0.05)
"""


def is_running(path):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(int(path.stem)).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def pids(tmp_path):
    """A folder in which `WITH_CHILDREN` leaves the ids of its processes."""
    (tmp_path / "pids").mkdir()
    return tmp_path / "pids"


def test_files_variables_secrets_and_the_users_own_sitecustomize(sweep, stored, client, home, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import builtins; builtins.MINE = 7")
    Path("config.txt").write_text("0.25")
    text = f"""{VARIABLES}
import sys
open("written.txt", "w"), open(sys.argv[1] + "/kept.txt", "w")
print(sys.argv[2:], MINE, "torch" in sys.modules, "score:", open("config.txt").read())"""
    keys = {"env": {"MY_TOKEN": "open-sesame", "PYTHONPATH": f"{tmp_path}/site{os.pathsep}{os.environ['PYTHONPATH']}"}}
    keys |= {"command": "train.py {output_dir} --password swordfish", "metric": "score", "higher_is_better": True}
    result = sweep(text, devices=2, **keys)
    (trial,) = result.trials
    assert trial.metrics["score"] == 0.25 and not {"steps", "samples_per_sec", "effective_lr"} & trial.metrics.keys()
    output = stored(trial, "output/rank-1.log")
    assert "['--password', '***'] 7 False" in output
    variables = json.loads(re.search("variables (.*)", output)[1])
    expected = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "MY_TOKEN": "***"}
    assert variables.items() >= expected.items() and "probe" not in variables["PYTHONPATH"]
    output_dir = Path(client.get_run(trial.run_id).data.tags["output_dir"])
    assert {path.name for path in output_dir.parent.rglob("*") if path.is_file()} == {"kept.txt", "written.txt"}
    files = [path.read_bytes() for path in home.rglob("*") if path.is_file()]
    assert not any(b"open-sesame" in content or b"swordfish" in content for content in files)

    assert sweep(devices=2, resume=True, **keys).trials[0].run_id == trial.run_id
    Path("config.txt").write_text("0.5")
    assert sweep(devices=2, resume=True, **keys).trials[0].metrics["score"] == 0.5


@pytest.mark.slow
def test_every_variable_of_torchrun_is_set(sweep, stored):
    ours = stored(sweep(VARIABLES, devices=2).trials[0])
    both = ours, under_torchrun("train.py", 2, Path.cwd())
    ours, theirs = (
        min(map(json.loads, re.findall("variables (.*)", text)), key=lambda each: each["RANK"]) for text in both
    )
    own_to_a_run = re.compile("MASTER_|PET_|TORCHELASTIC_(RUN_ID|USE_AGENT|ERROR_FILE|SIGNALS)")
    added = {name: value for name, value in theirs.items() if name not in os.environ and not own_to_a_run.match(name)}
    assert len(added) > 10 and ours.items() >= added.items() and {"MASTER_ADDR", "MASTER_PORT"} < ours.keys()


def test_the_first_failure_is_shown_and_no_process_is_left(sweep, pids):
    text = f"""{WITH_CHILDREN}
if rank == 0:
    sys.exit("RuntimeError: Connection closed by peer")
time.sleep(0.5)
raise ValueError("the real cause")"""
    (trial,) = sweep(text, command=f"train.py {pids}", devices=2).trials
    assert re.match(r"rank 1 on \S+ exited with status 1: ValueError: the real cause\n", trial.reason), trial.reason
    assert (trial.status, trial.metrics["restarts"]) == ("failed", 0) and not any(map(is_running, pids.iterdir()))


def test_the_cause_of_an_abort_is_not_buried_under_torchs_cpp_frames(sweep):
    text = """import os
print("Loss.cu:245: nll_loss_forward: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed.")
print("terminate called after throwing an instance of 'c10::AcceleratorError'")
print("  what():  CUDA error: device-side assert triggered")
for number in range(36):
    print(f"frame #{number}: <unknown function> + 0xc114 (0x7f47b2b73114 in libc10_cuda.so)")
print("frame #2: cannot decode")
os.abort()"""
    first, *rest = sweep(text, devices=1).trials[0].reason.splitlines()
    assert "SIGABRT" in first and "device-side assert triggered" in first and "t < n_classes" in rest[1]
    assert rest[-1] == "  frame #2: cannot decode"


def test_the_shells_working_folder_is_no_password(sweep, stored):
    (trial,) = sweep("import os; print(os.environ['PWD'] + '/data')", devices=1, env={"PWD": "/home/me/project"}).trials
    assert stored(trial) == "/home/me/project/data\n"


def test_a_device_count_that_is_refused_fails_alone(sweep):
    text = "import os; assert os.environ['WORLD_SIZE'] == '1', 'one device only'; print('acc 0.5')"
    result = sweep(text, metric="acc", sweep={"devices": [2, 1]})
    assert [trial.status for trial in result.trials] == ["failed", "finished"]
    assert "AssertionError: one device only" in result.trials[0].reason.splitlines()[0]
    assert result.recommendation.command == "OMP_NUM_THREADS=1 torchrun --nproc-per-node 1 train.py"


def test_a_metric_that_is_never_printed_costs_one_trial(sweep, tmp_path):
    text = f"print('.', file=open('{tmp_path}/runs', 'a')); print('train loss 2.0, Val Acc: 80%')"
    with pytest.raises(raydp.InputError, match=r"never printed val_loss.* names: train loss, Val Acc\. .*not run"):
        sweep(text, command="train.py {lr}", metric="val loss", sweep={"lr": [1, 2, 3]})
    assert (tmp_path / "runs").read_text() == ".\n"


@pytest.mark.slow
def test_a_killed_driver_leaves_no_process(pids, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/train.py").write_text(f"{WITH_CHILDREN}time.sleep(600)")
    (tmp_path / "app/job.yaml").write_text(f"command: train.py {pids}\ndevices: 2\nshare_devices: true")
    running = Running("sweep", tmp_path / "app/job.yaml", RAYDP_HOME=tmp_path / "home")
    running.until(lambda: len(list(pids.iterdir())) == 4)
    running.process.kill()
    assert until(lambda: not any(map(is_running, pids.iterdir())), 120)


@pytest.mark.slow
def test_a_lost_node_restarts_the_trial(pids, tmp_path):
    (tmp_path / "app").mkdir()
    text = f"{WITH_CHILDREN}time.sleep(0 if os.path.exists('{tmp_path}/lost') else 600)\nprint('acc 0.5')"
    (tmp_path / "app/train.py").write_text(text)
    (tmp_path / "app/job.yaml").write_text(f"command: train.py {pids}\ndevices: 2\nmetric: acc")
    with contextlib.closing(Nodes(2)) as nodes:
        running = Running("sweep", tmp_path / "app/job.yaml", RAYDP_HOME=tmp_path / "home", RAY_ADDRESS=nodes.address)
        running.until(lambda: len(list(pids.iterdir())) == 4)
        nodes.add()
        (tmp_path / "lost").touch()
        nodes.kill(nodes.ids[0])
        (trial,) = running.result()["trials"]
        assert (trial["status"], trial["metrics"]["restarts"], trial["metrics"]["acc"]) == ("finished", 1, 0.5)
        assert until(lambda: not any(map(is_running, pids.iterdir())), 60)
