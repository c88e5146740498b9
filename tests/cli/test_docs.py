"""The manual's commands run as printed, cut short where they would train for minutes. Its links lead somewhere."""

import contextlib
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import raydp as package
from raydp.job.schema import TRIAL_KEYS
from tests.support import log_samples as samples
from tests.support.helpers import ROOT, TOY

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT = ["max_steps=8", "test_samples=16", "accelerator=cpu"]


def blocks(language, pages=PAGES):
    return [
        block for page in pages for block in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
    ]


def commands(program):
    lines = (line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines())
    return [line for line in lines if line.startswith(f"{program} ")]


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                page,
                anchor,
            )


def test_every_setting_is_in_the_reference():
    assert [key for key in TRIAL_KEYS if f"`{key}`" not in (ROOT / "docs/job-file.md").read_text()] == []


def test_make_has_the_targets():
    targets = {
        target for page in PAGES for target in re.findall(r"(?:^|`)make ([a-z][a-z -]*)", page.read_text(), re.M)
    }
    subprocess.run(["make", "--dry-run", *" ".join(targets).split()], cwd=ROOT, check=True, capture_output=True)


def test_job_files_and_submitted_sweeps_are_valid(run_command, tmp_path):
    (tmp_path / "jobs").symlink_to(ROOT / "jobs")
    (tmp_path / "my_model.py").write_text(blocks("python", [ROOT / "docs/your-own-model.md"])[0])
    for block in blocks("yaml"):
        (tmp_path / "job.yaml").write_text(block)
        run_command("sweep", "job.yaml", "--dry-run")
    submitted = [line.partition("-- raydp ")[2] for line in commands("ray") if "-- raydp sweep" in line]
    submitted += [f"sweep {line.partition('slurm.sbatch ')[2]}" for line in commands("sbatch") if ".sbatch" in line]
    assert submitted and all(run_command("sweep", "--dry-run", *shlex.split(line)[1:]) for line in submitted)


@pytest.mark.slow
def test_the_raydp_commands(run_command, warm, tmp_path):
    (tmp_path / "jobs").symlink_to(ROOT / "jobs")
    for block in (*blocks("python"), *blocks("yaml")):
        if named := re.match(r"# (\w+\.\w+)\n", block):
            (tmp_path / named[1]).write_text(block)
    files = {"nccl.log": samples.nccl(), "nccl.log.gz": samples.nccl(), "other.log": "it 1 L=2.0\nit 2 L=1.0\n"}
    files["throughputs.csv"] = "devices,samples_per_sec\n1,100\n8,750\n16,1400\n"
    files |= {"8gpu.log": samples.megatron(970), "16gpu.log": samples.megatron(500)}
    logs = ["train", "gpu", "tpu", *(f"{side}{repeat}" for side in "ab" for repeat in "1234")]
    for name, text in (files | {f"{log}.log": samples.xla([100] * 20) for log in logs}).items():
        (tmp_path / name).write_text(text)
    sweep_id = run_command("sweep", "jobs/lenet.yaml", *SHORT, "--json")["sweep_id"]
    for line in commands("raydp"):
        words = shlex.split(re.sub(r"\w*SWEEP_ID", sweep_id, line), comments=True)[1:]
        if "--" in words or "accelerator=cuda" in words:  # `tests/scripts` and `tests/gpu` run such sweeps
            words.insert(1, "--dry-run")
        if words[0] == "doctor":  # which may object only to the cores that the tests' Ray claims
            findings = run_command(*words, "--json", status=None)["findings"]
            assert {each["check"] for each in findings if not each["ok"]} <= {"devices"}, line
            continue
        assert run_command(*words, *SHORT * ("jobs/lenet.yaml" in words), status=int("# exits 1" in line)), line

    with contextlib.chdir(tmp_path):
        search = package.sweep(package.Job(workload=TOY, search={"trials": 2}, sweep={"lr": [0.1, 0.2]}))
        shutil.copy(Path(search.report).parents[2] / "studies" / f"{search.sweep_id}.log", "study.log")
        names = {"result": search}
        for block in blocks("python"):
            if any(sign in block for sign in ("import mlflow", "import optuna", 'raydp.Job(workload="')):
                exec(block, names)
        names["mlflow"].set_tracking_uri(None)
        assert len(names["study"].trials) == 2 and names["weights"].keys() == names["model"].state_dict().keys()
