import pytest
import yaml

import raydp
from raydp.core.errors import InputError
from raydp.driver.resolved_job import resolve_job
from raydp.job.job import load_job
from tests.support.helpers import ROOT


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
        return resolve_job(load_job(tmp_path / "a.yaml", overrides)).spec

    (tmp_path / "m.py").write_text("def build(**args): ...\n")
    return load


@pytest.mark.parametrize("path", sorted((ROOT / "jobs").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_jobs_load_by_name(path):
    assert resolve_job(load_job(path.stem)).spec.name == path.stem


def test_numbers_are_numbers_and_text_is_text(load):
    job = load(
        "workload: m.py:build\nlr: 1e-3\n"
        "args: {eps: 1e-5, n: 010, t: 1:30, q: '1e3', d: 2024-01-02}\nenv: {A: 1.10, B: off}\n"
    )
    (settings,) = job.grid
    assert settings.lr == 0.001 and settings.env == {"A": "1.10", "B": "off"}
    assert settings.args == {"eps": 1e-5, "n": 10, "t": "1:30", "q": "1e3", "d": "2024-01-02"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(load, encoding):
    assert load("workload: lenet\r\nlr: 0.5\r\n", encoding=encoding).grid[0].lr == 0.5


def test_utf16_without_a_byte_order_mark_is_refused_with_the_remedy(load):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        load("workload: lenet\n", encoding="utf-16-le")


@pytest.mark.parametrize("job", [{"workload": "lenet"}, print])
def test_a_sweep_of_something_that_is_no_job_says_how_to_make_one(job):
    with pytest.raises(InputError, match=r"raydp.Job\(workload="):
        raydp.sweep(job)


def test_null_unsets_a_setting(load):
    assert load("workload: lenet\nmax_steps: 5\n", "max_steps=null").grid[0].max_steps is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nepoch: 3", r"a.yaml:3: epoch: unknown key. Did you mean epochs\?"),
        ("sweep:\n  lr: [1]\n  batchsize: [1]", r"a.yaml:4: sweep.batchsize: unknown key. Did you mean batch_size\?"),
        ("learning_rate: 1", r"Did you mean lr\?"),
        ("target_acc: 0.8", r"Did you mean target_accuracy\?"),
        ("lr: fast", r"a.yaml:2: lr: 'fast' should be a valid number"),
        ("lr: 0,1", "decimals with a point"),
        ("lr: 1e999", "finite"),
        ("lr: -1", "greater than 0"),
        ("lr:", "an empty value"),
        ("devices: true", "should be a number"),
        ("devices: 1.5", "should be a valid integer"),
        ("devices: [1, 2]", "put it under `sweep:`"),
        ("lr: 1\nlr: 2", "a.yaml:3: lr is also set on line 2"),
        ("sweep: {lr: []}", "at least one value"),
        ("sweep: {lr: [0.1, 1e-1]}", "listed twice"),
        ("sweep: {name: [a, b]}", "cannot be an axis"),
        ("sweep:\n\tlr: [1]", "a.yaml:3: .*not tabs"),
        ("lr:0.1\nepochs: 2", "space after the colon"),
        ("batch_size: 8\nsweep: {batch_per_device: [4]}", "a.yaml:3: sweep.batch_per_device: cannot be set with"),
        ("lr_scaling: linear", "needs base_batch_size"),
        ("grad_accum: 4", "a.yaml:2: grad_accum: .* micro_batch"),
        ("gradient_accumulation_steps: 4", "micro_batch"),
        ("epochs: 2\nsteps: 9", "a.yaml:3: steps: cannot be set with epochs"),
        ("warmup_steps: 2\nwarmup_ratio: 0.1", "cannot be set with warmup_steps"),
        ("steps: 5\nwarmup_steps: 6", "more than steps"),
        ("betas: [0.9, 0.95]", "applies to adam and adamw alone"),
        ("optimizer: adam\nsweep: {betas: [0.9, 0.95]}", "an axis a list of such pairs"),
        ("higher_is_better: true", "Set metric too"),
        ("sweep: {metric: [loss, accuracy]}", "cannot be an axis"),
        ("optimizer: adam\nmomentum: 0.9", "sgd alone"),
        ("accelerator: cpu\ncollective: nccl", "needs accelerator cuda"),
        ("args: {agument: true}", r"a.yaml:2: args.agument: .*Did you mean augment\?"),
        ("sweep: {args: {width: [1, 2]}}", r"write `args.width: \[a, b\]`"),
        ("sweep: {batch_size: [1,024]}", "without commas"),
        ("args: {augment: flase}", "should be true or false"),
        ("env: {A-B: 1}", "not the name of an environment variable"),
        ("args: !!python/object/apply:os.getcwd []", "tag .* is not allowed"),
        ("# " + "x" * 300_000, "at most 256 KiB"),
        ("args: " + "[" * 50_000, "nested more than 16|nesting depth"),
        ("args: " + "[" * 17 + "]" * 17, "nested more than 16"),
        ("args: &a {b: *a}", "nested more than 16"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
            "more than 20,000 values",
        ),
        (f"sweep: {{seed: {list(range(200))}, epochs: {list(range(1, 201))}}}", "40,000 trials"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals(load, text, message):
    with pytest.raises(InputError, match=message):
        load(f"workload: lenet\n{text}\n")


def test_a_length_on_the_command_line_replaces_the_files(load):
    text = "workload: lenet\noptimizer: adam\nepochs: 3\nwarmup_epochs: 1\n"
    (settings,) = load(text, "steps=50", "warmup_ratio=0.1", "betas=[0.8,0.9]").grid
    assert (settings.total_steps(1000), settings.warmup_epochs, settings.betas) == (50, 0, [0.8, 0.9])
    job = load(text, "betas=[0.8,0.9],[0.8,0.99]", "epochs=1.5,2.0")
    assert repr(job.axes) == "{'betas': [[0.8, 0.9], [0.8, 0.99]], 'epochs': [1.5, 2]}"


def test_overrides(load):
    text = "workload: m.py:build\nargs: {depth: 2}\nsweep: {lr: [1, 2], batch_size: [8]}\n"
    job = load(
        text, "lr=1e-3", "devices=1,2,4", "args.sizes=[1,2]", "args.note=a: b #c", "batch_per_device=4", "env.X='a,b'"
    )
    assert job.axes == {"devices": [1, 2, 4]}
    assert [settings.global_batch for settings in job.grid] == [4, 8, 16]
    assert job.grid[0].args == {"depth": 2, "sizes": [1, 2], "note": "a: b #c"}
    assert (job.grid[0].lr, job.grid[0].env) == (0.001, {"X": "a,b"})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lr", "not key=value"),
        ("max_steps=", "has no value.*max_steps=null"),
        ("lr=fast", "command line: lr: 'fast'"),
        ("devics=1,2", "command line: .*devices"),
        ("lr=1,", "empty"),
        ("batch_size=1,024", "without the comma"),
        ("sweep=3", "not key=value"),
    ],
)
def test_bad_overrides(load, override, message):
    with pytest.raises(InputError, match=message):
        load("workload: lenet\nlr: 0.1\n", override)


def test_an_override_beats_an_axis_of_args_and_no_folder_hides_built_in_data(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mnist").mkdir()
    job = load("workload: m.py:build\nsweep: {args: [{w: 1, d: 1}, {w: 2, d: 2}]}\n", "args.w=8", "data=mnist")
    assert [(each.args["w"], each.data) for each in job.grid] == [(8, "mnist")] * 2


def test_device_counts_take_turns_and_new_data_is_loaded_least_often(load):
    job = load("workload: m.py:build\nsweep: {devices: [1, 2], lr: [1, 2], args.w: [5, 6]}\n")
    assert [each.devices for each in job.grid] == [1, 2, 2, 1, 1, 2, 2, 1]
    assert [each.args["w"] for each in job.grid] == [5] * 4 + [6] * 4


def test_the_resolved_job_runs_the_same_trials(load):
    job = load("workload: m.py:build\nargs: {a: 1e-5, t: '1e3'}\nsweep: {devices: [1, 2], args.w: [5, 6]}\n", "lr=1e-7")
    assert load(job.resolved_yaml()).grid == job.grid
    assert yaml.safe_load(job.resolved_yaml())["precision"] == "fp32"


def test_a_job_in_python_is_checked_the_same_way():
    assert "devices" in repr(raydp.Job(workload="lenet", sweep={"devices": (1, 2)}))
    assert "lr=0.5" in repr(raydp.Job.load("lenet", "lr=0.5"))
    with pytest.raises(raydp.InputError, match="Job: epoch: unknown key"):
        raydp.Job(workload="lenet", epoch=1)
