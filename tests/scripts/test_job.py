"""A script's job is checked, and its folder read, before anything runs."""

import contextlib
import shutil
import subprocess

import pytest

import raydp
from raydp.core.command import shown_command
from raydp.core.events import RankInfo
from raydp.core.settings import Settings
from raydp.driver.resolved_job import resolve_job
from raydp.job.job import as_spec, load_job
from raydp.job.rerun import torchrun_command
from raydp.workloads import script_folder
from raydp.workloads.working_copy import WorkingCopy


@pytest.fixture
def project(tmp_path):
    (tmp_path / "train.py").write_text("print('hello')\n")
    with contextlib.chdir(tmp_path):
        yield tmp_path


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train.py", "put its command after `--`"),
        ("lr=0.1 -- train.py --lr {learning_rate}", "{learning_rate} is no placeholder. Did you mean lr?"),
        ("lr=0.1,0.2 -- train.py", "lr: the command never uses it"),
        ("seed=0,1 -- train.py", "seed: the command never uses it"),
        ("args.width=1,2 -- train.py", "Put {args.width} after"),
        ("-- train.py --lr {lr}", "has {lr}, but the job sets no lr"),
        ("-- train.py {args.width}", "the job sets no args.width"),
        ("-- train.py {batch_per_device}", "the job sets no batch_size"),
        ("devices=2,3 batch_size=64 -- train.py {batch_per_device}", "64 does not divide among 3 devices"),
        ("precision=bf16 -- train.py", "precision: only raydp's own loop can honour it"),
        ("optimizer=sgd -- train.py", "optimizer: only raydp's own loop"),
        ("accelerator=xla -- train.py", "not on xla"),
        ("target=0.9 -- train.py", "target: needs a metric"),
        ("metric=quality -- train.py", "Set higher_is_better"),
        ("metric={pattern:\t'a',name:\tacc} -- train.py", "needs a group around the number"),
        ("-- torchrun --nproc-per-node 2 train.py", "raydp takes the place of torchrun"),
        ("-- X=1 train.py", "Write env.X="),
        ("-- run.sh", "should start with a .py file"),
        ("-- other.py", "other.py does not exist"),
        ("-- -m no_such_module", "neither installed nor in"),
        ("-- train.py --hf-token ***", "Give the real value"),
        ("args.k=sesame -- train.py --api-key {args.k}", "Call it args.api_key"),
        ("lenet -- train.py", "takes the place of workload"),
        ("lenet target=0.5 target_accuracy=0.6", "another name for target_accuracy"),
        ("--", "Give a job file"),
    ],
)
def test_a_wrong_job_is_refused_with_its_cause(project, run_command, line, message):
    assert message in run_command("sweep", "--dry-run", *line.split(" "), status=2)


def test_a_shell_is_not_pretended(project):
    with pytest.raises(raydp.InputError, match="no shell runs it"):
        raydp.Job(command="train.py > log.txt")


def test_a_value_stays_one_word_and_nothing_is_imposed(project):
    command = "python -u train.py --name={args.name} '{\"a\": 1}' {{lr}} ${x} {batch_size}/{batch_per_device} {nodes}"
    job = as_spec(raydp.Job(command=command, args={"name": "a b; $(c) {seed}"}, batch_per_device=4, devices=2))
    (settings,) = job.grid
    words = ["train.py", "--name=a b; $(c) {seed}", '{"a": 1}', "{lr}", "${x}", "8/4", "1"]
    assert (job.name, settings.command_words(1, "out")) == ("train", words)
    assert not {"lr", "epochs", "seed", "optimizer", "precision"} & settings.params().keys()
    assert settings.labels([]) == {"devices": "2", "batch": "8"}
    (project / "again.yaml").write_text(job.resolved_yaml())
    assert load_job("again.yaml").grid == job.grid


def test_a_dry_run_shows_the_command_without_its_secrets(project, run_command):
    words = ["lr=1e-5,0.1", "--", "train.py", "--api-key", "sesame", "db=pg://me:hunter2@host", "--lr={lr}", "--json"]
    printed = run_command("sweep", "--dry-run", *words[:-1])
    assert "runs: train.py --api-key '***' 'db=pg://me:***@host' --lr=1e-5" in printed and "1 file" in printed
    assert "sesame" not in printed and "hunter2" not in printed


def test_numbers_stay_and_nested_secrets_go():
    command = """t.py --max-token 512 --use-auth-token true --opts db.password sesame --cfg '{"api_key": "sesame"}'"""
    assert shown_command(command) == command.replace("password sesame", "password '***'").replace("sesame", "***")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def test_a_copy_has_the_files_and_links_to_what_is_ignored(tmp_path):
    files = {".git/HEAD": "", ".gitignore": "\ufeff*.pt\r\ndata/\r\n", "beside/table.csv": "1", "app/run/train.py": ""}
    files |= {"app/.gitignore": "!start.pt", "app/start.pt": "", "app/run/last.pt": "", "app/data/big": "2"}
    write(tmp_path / "repo", files | {"app/conf/a.yaml": "3", "app/env/pyvenv.cfg": "", "app/old.log": ""})
    (tmp_path / "repo/app/empty").mkdir()
    folder = script_folder.snapshot("run/train.py", tmp_path / "repo/app")
    assert set(folder.files) == {"app/.gitignore", "app/conf/a.yaml", "app/run/train.py", "app/start.pt"}
    made, copy = WorkingCopy(folder, tmp_path / "copy"), tmp_path / "copy/app"
    assert [(copy / name).read_text() for name in ("../beside/table.csv", "data/big", "conf/a.yaml")] == [*"123"]
    assert (copy / "empty").is_dir() and not (copy / "old.log").exists() and not made.changed_originals()
    write(copy, {"conf/a.yaml": "changed", "run/last.pt": "changed", "data/cache": "", "out/model.bin": ""})
    shutil.copy2(copy / "run/train.py", copy / "out/backup.py")
    (copy / "out/latest").symlink_to("model.bin")
    made.keep_only_what_was_written()
    kept = {path.name for path in copy.parent.rglob("*") if path.is_file()}
    assert kept == {"a.yaml", "last.pt", "model.bin", "backup.py", "latest"}
    assert made.changed_originals() == [str(tmp_path / "repo/app/data")]
    assert [(tmp_path / "repo/app" / name).read_text() for name in ("data/big", "conf/a.yaml", "run/last.pt")] == [
        "2",
        "3",
        "",
    ]


def test_a_script_elsewhere_brings_its_own_folder_and_the_files_that_are_named(tmp_path):
    write(tmp_path, {"src/train.py": "", "src/model.py": "", "work/a.yaml": "", "work/other.txt": "", "data/x": "4"})
    folder = script_folder.snapshot(f"{tmp_path}/src/train.py --config=a.yaml", tmp_path / "work")
    assert {name.partition("/")[2] for name in folder.files} == {"src/train.py", "src/model.py", "work/a.yaml"}
    WorkingCopy(folder, copy := tmp_path / "copy")
    assert folder.script == "../src/train.py" and (copy / folder.start / "../data/x").read_text() == "4"


def test_only_an_edit_of_the_scripts_files_changes_the_trials(project):
    def digest(**files):
        write(project, files)
        return resolve_job(load_job("job.yaml")).source.digest

    first = digest(**{"job.yaml": "command: train.py", "conf.json": "1", ".gitignore": "out"})
    assert digest(**{"job.yaml": "command: train.py\ndevices: 2", "out/model.pt": "", "sweep.log": ""}) == first
    assert digest(**{"conf.json": "2"}) != first


def test_a_large_folder_is_refused_with_what_makes_it_so(project):
    (project / "checkpoints").mkdir()
    with (project / "checkpoints/last.pt").open("w") as file:
        file.truncate(script_folder.MAX_BYTES + 1)
    with pytest.raises(raydp.InputError, match=r"more than 100 MiB .* in checkpoints\. List data"):
        resolve_job(as_spec(raydp.Job(command="train.py")))


def test_a_scripts_metric_is_no_setting_that_would_change_its_stored_keys():
    (settings,) = as_spec(raydp.Job(command="train.py", metric="odd", higher_is_better=True)).grid
    assert settings == Settings(command="train.py")


@pytest.mark.parametrize(("variables", "host"), [({}, "first"), ({"MASTER_ADDR": "another"}, "another")])
def test_the_torchrun_line_of_several_nodes_can_be_run_on_others(variables, host):
    names = ("first", "second")
    ranks = [RankInfo(host=name, address=name, node_id=name, device="d", threads=1, cores=2) for name in names]
    line = torchrun_command(Settings(command="train.py '$HOME'", devices=2), ranks, ".")
    printed = subprocess.check_output(
        ["/bin/sh", "-c", f'torchrun() {{ echo "$@"; }}; {line}'], env=variables, text=True
    )
    assert printed == f"--nproc-per-node 1 --nnodes 2 --rdzv-backend c10d --rdzv-endpoint {host}:29400 train.py $HOME\n"
