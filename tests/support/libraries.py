"""The scripts in `scripts/`, each with what is true of it, and a way to run one under the real torchrun."""

import dataclasses
import json
import os
import re
import shlex
import subprocess
import sys

from tests.support.helpers import ROOT
from tests.support.servers import free_port

SCRIPTS = ROOT / "tests/support/scripts"


@dataclasses.dataclass(frozen=True)
class Case:
    file: str
    metric: str
    printed: str  # a regular expression for the metric's value, written for this script alone
    flag: str = "{batch_per_device}"
    micro_batches: int = 2  # of the size that the flag gives
    lr: float = 0.05

    def keys(self, more=""):
        command = f"{SCRIPTS / self.file} --batch {self.flag} --lr {{lr}} {more}"
        return {"command": command, "metric": self.metric, "lr": self.lr, "batch_size": 16}


CASES = {
    "DDP": Case("plain_ddp.py", "Val Acc", r"Val Acc: ([\d.]+%)"),
    "Lightning": Case("with_lightning.py", "val_loss", r"val_loss=([\d.]+)"),
    "Trainer": Case("with_trainer.py", "eval_loss", r"'eval_loss': '?([\d.e-]+)", lr=0.002),
    "Accelerate": Case("with_accelerate.py", "accuracy", r"'accuracy': ([\d.]+)"),
    "FSDP2": Case("with_fsdp2.py", "loss", r"loss=([\d.]+)", micro_batches=1, lr=0.01),
    "nanoGPT": Case("like_nanogpt.py", "val loss", r"val loss ([\d.]+)", "{batch_size}", 1, lr=0.01),
}


def own_clock(output):
    """Returns the steps and the samples a second that a script has counted itself."""
    return json.loads(re.search(r"own clock (.*)", output)[1])


def printed_value(case, output):
    text = re.findall(case.printed, output)[-1]
    return float(text.rstrip("%")) / (100 if text.endswith("%") else 1)


def under_torchrun(words, devices, folder):
    """Returns the output of a script that the real torchrun has run."""
    words = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(devices), *shlex.split(words)]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PET_MASTER_PORT": str(free_port())}
    done = subprocess.run(words, cwd=folder, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert done.returncode == 0, done.stdout
    return done.stdout
