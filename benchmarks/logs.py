"""How long `raydp import` takes over a large log of each common kind, and how much memory it needs."""

import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.measuring import row
from tests.support import log_samples as samples

MB = 10**6
# A process inherits its parent's peak memory, so the command is started by a small one.
_MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def _trainer_record(step: int, loss: float) -> str:
    record = {"epoch": step / 7000, "grad_norm": loss / 3, "learning_rate": 1 / step, "loss": round(loss, 4)}
    return json.dumps(record | {"step": step}, indent=2) + ",\n"


def _trainer_console(step: int, loss: float) -> str:
    bar = f"\r {step // 10**5}%|██▌       | {step}/9000000 [10:02<1:19:30,  {loss:.2f}it/s]"
    record = {"loss": round(loss, 4), "grad_norm": loss / 3, "learning_rate": 1 / step, "epoch": round(step / 7e3, 2)}
    return bar + f"\n{record}\n" * (step % 10 == 0)


def _xla_line(step: int, loss: float) -> str:
    values = f"Loss={loss:.5f} Rate={400 + loss:.2f} GlobalRate=390.00 Time=03:04:05"
    return f"| Training Device=xla:0/{step % 4} Epoch=1 Step={step // 4} {values}\n"


KINDS: dict[str, tuple[str, Callable[[int, float], str], str]] = {  # the start, each step's text, and the end
    "Megatron": ("", lambda step, loss: samples.megatron_line(step, loss, 500 + loss), ""),
    "torchtitan": ("", lambda step, loss: samples.torchtitan_line(step, loss, int(9000 + 99 * loss)), ""),
    "nanoGPT": ("", lambda step, loss: f"iter {step}: loss {loss:.4f}, time {220 + loss:.2f}ms, mfu 37.02%\n", ""),
    "torch_xla": ("", _xla_line, ""),
    "`step 1 loss 2.3 lr 0.001`": ("", lambda step, loss: f"step {step} loss {loss:.4f} lr 0.001\n", ""),
    "short lines from 8 ranks": ("", lambda line, loss: f"[rank{line % 8}]:step {line // 8} loss {loss:.4f}\n", ""),
    "short lines without steps": ("", lambda _, loss: f"loss {loss:.4f} lr 0.001\n", ""),
    "the Trainer's console": ("", _trainer_console, ""),
    "`trainer_state.json`": ('{\n"log_history": [\n', _trainer_record, '{"step": 0}\n]\n}'),
    "JSON Lines": ("", lambda step, loss: json.dumps({"step": step, "loss": loss, "lr": 1e-3}) + "\n", ""),
    "Lightning's CSV": ("epoch,step,train_loss,val_loss\n", lambda step, loss: f"{step // 9000},{step},{loss},\n", ""),
}


def write_log(path: Path, kind: str, size: int) -> int:
    """Writes a log of about `size` bytes, and returns its number of lines."""
    (start, text_of, end), draw, lines, written = KINDS[kind], random.Random(0), 0, 0
    with path.open("wb") as file:
        file.write(start.encode())
        for step in itertools.count(1):
            written += file.write(text := text_of(step, draw.uniform(2, 3)).encode())
            lines += text.count(b"\n") + text.count(b"\r")
            if written >= size:
                break
        file.write(end.encode())
    return lines


def import_log(path: Path) -> tuple[float, float]:
    """Returns the seconds and the peak megabytes of the whole command, into a store that exists."""
    variables = os.environ | {"RAYDP_HOME": str(path.parent / "home"), "MLFLOW_TRACKING_URI": ""}
    command = [sys.executable, "-c", _MEASURE, sys.executable, "-m", "raydp", "import", path]
    began = time.perf_counter()
    kilobytes = int(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout)
    return time.perf_counter() - began, kilobytes * 1024 / MB


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_log(path := Path(folder, "log"), "nanoGPT", 1000)
        import_log(path)
        for kind in KINDS:
            lines = write_log(path, kind, 100 * MB)
            seconds, memory = import_log(path)
            write_log(path, kind, 300 * MB)
            row(
                kind,
                f"{lines / 1e6:.1f} million",
                f"{seconds:.1f} s",
                f"{memory:.0f} MB",
                f"{import_log(path)[1]:.0f} MB",
            )
