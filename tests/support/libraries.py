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


FAULTS = {  # that `plain_ddp.py` can plant, each with words that name it
    "slow_loader": "The loader is slow",
    "slow_rank": "One rank is slow",
    "always_sync": "an allreduce for every micro-batch",
    "no_sampler": "Every rank trains on the same samples",
    "own_shuffle": "Every rank goes through all of the data",
    "no_wrapper": "weights differ because nothing syncs them",
    "fixed_lr": "never had the trial's lr: with lr=0.05, its highest was 0.02",
    "no_set_epoch": "Call sampler.set_epoch",
    "no_train_mode": "stays in eval mode",
    "no_zero_grad": "gradients are not cleared",
    "anomaly": "anomaly detection is on",
    "own_metric": "ranks print different values",
    "slow_logging": "own code between two steps takes",
    "slow_evaluation": "longer evaluating than training",
}


def named_faults(answer):
    return {fault for fault, words in FAULTS.items() if words in " ".join(answer)}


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
