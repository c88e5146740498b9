"""A step of a small BERT beside Hugging Face's Trainer, and the memory of streams and of torchmetrics."""

import contextlib
from functools import partial

from benchmarks.measuring import HERE, accelerator, compare, in_turns, row
from benchmarks.sides import THIS_HOST, Side, our_step, peer_step

# The Trainer's defaults. It loads its batches in the training process, so raydp does too.
RECIPE = {"optimizer": "adamw", "schedule": "linear", "grad_clip": 1, "no_decay": "true", "loader_workers": 0}
SIZES = {"cpu": ((128, 2, 40), (256, 4, 16)), "cuda": ((256, 4, 60), (768, 12, 60))}  # width, layers and steps


def against_the_trainer(repeats: int) -> None:
    on, workload = accelerator(1), f"{HERE}/peers/trainer.py:build"
    with (
        contextlib.closing(Side("benchmarks.warm", [THIS_HOST])) as ours,
        contextlib.closing(Side("benchmarks.peers.trainer", [THIS_HOST], OMP_NUM_THREADS="1")) as peer,
    ):
        for width, layers, steps in SIZES[on]:
            work = {"batch_size": 16, "steps": steps, "lr": 5e-5}
            own = {"workload": workload, "args.width": width, "args.layers": layers, "devices": 1, "accelerator": on}
            sides = {
                "Trainer": partial(peer_step, peer, width=width, layers=layers, on=on, **work),
                "raydp": partial(our_step, ours, **own, **work, **RECIPE),
            }
            seconds = {name: each[1:] for name, each in in_turns(sides, repeats + 1).items()}  # the first is cold
            compare(f"BERT with {layers} layers of {width}", seconds, "Trainer", "raydp")


def memory() -> None:
    """Prints a replica's peak memory. The stream is read inside it, so that this counts too."""
    text, tensors = ["streamed-language-model", "lr=3e-3"], f"{HERE.parent}/tests/support/models/streams.py:build"
    scored = [*text, f"workload={HERE}/huggingface_metric.py:build", "steps=20"]
    cases = [
        ("a stream of tensors", ["lenet", f"workload={tensors}", "batch_size=32", "lr=0.01"], "steps", 3000),
        ("the example's stream of text", [*text, "eval_steps=10000"], "steps", 200),
        ("a held-out set under torchmetrics", scored, "test_samples", 1000),
    ]
    with contextlib.closing(Side("benchmarks.warm", [THIS_HOST])) as side:
        for name, job, setting, size in cases:
            words = ["sweep", *job, "devices=1", "loader_workers=0", "accelerator=cpu"]
            results = [side.ask(words=[*words, f"{setting}={size * times}"]) for times in (1, 1, 10)]
            peaks = [result["trials"][0]["metrics"]["peak_memory_bytes"] for result in results[1:]]  # the first is cold
            row(f"{name}, from {setting}={size}", *(f"{each / 2**20:,.0f} MiB" for each in peaks))
