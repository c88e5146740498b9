"""The ways in which trainers word their lines, where the usual names of `vocabulary.py` do not suffice.

Each row follows the code that prints the line. A cue sees every number of the line as `0`, with no sign or decimals.
"""

import functools
import re
from dataclasses import dataclass, field

from raydp.logs import figures, vocabulary
from raydp.logs.figures import DOUBTFUL, PART, Figure, Speed, speed
from raydp.logs.vocabulary import Names


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """A kind of line, and what its numbers mean."""

    trainer: str = ""  # empty for a wording that many scripts share
    cue: str  # a regular expression that finds such a line; its named groups are the numbers that have no name there
    names: Names = field(default_factory=dict)  # what its names and its own groups mean
    held_out: str = ""  # the split that the line is about, if it does not say
    negative_loss_is_none: bool = False  # a pipeline stage without a loss prints -1, or the sum of that over ranks


GROUPS = {"step": figures.STEP, "epoch": figures.EPOCH, "rank": figures.RANK, "ranks": figures.RANKS}
GROUPS |= {"length": figures.EPOCH_LENGTH, "tokens": figures.STEP_TOKENS, "duration": figures.EPOCH_SECONDS}

_STEP_OF_EPOCH = r"\[ *(?P<step>\d+)/(?P<length>\d+)"
_BRACKET = r"(?:\(train\))?(?: *[\[(#] *|)"  # or nothing, as in `step100`
_EPOCH_MEAN = Figure("loss", "train_loss_epoch", DOUBTFUL)
_WHOLE_RUN = (
    "Its speed is the mean of the whole run, with warm-up and evaluation. "
    "Older releases of the Trainer overstate it for a run that was resumed."
)

DIALECTS = [
    Dialect(trainer="Hugging Face Trainer", cue=r"\{'(?:loss|eval_\w+)': .*'epoch': "),
    Dialect(
        trainer="Hugging Face Trainer",
        cue=r"train_samples_per_second|train_runtime.*'train_loss'|^ +train_(?:loss|runtime|steps_per_second) +=",
        names={
            "train(ing)? loss": figures.MEAN_LOSS,
            "train runtime": figures.TRAIN_SECONDS,
            "train samples per second": speed(1, Speed("samples", covers="run", note=_WHOLE_RUN)),
            "train steps per second": figures.MEAN_STEP_RATE,
        },
    ),
    Dialect(
        trainer="Hugging Face Trainer",
        cue="train_tokens_per_second",
        names={"train tokens per second": speed(2, Speed("tokens", covers="run", note=_WHOLE_RUN))},
    ),
    Dialect(
        trainer="Megatron",
        cue="elapsed time per iteration",
        names={
            "elapsed time per iteration ms": speed(0, Speed("steps", seconds=1e-3)),
            "elapsed time per iteration s": speed(0, Speed("steps", seconds=1)),
            "global batch size": figures.STEP_BATCH,
            "samples per second|tokens per .*": None,  # the time and the batch give the same, with more digits
        },
    ),
    Dialect(cue=r"(?:using world size:|^ +world_size \.+) (?P<ranks>\d+)"),
    Dialect(
        trainer="torchtitan",
        cue=r"step: +\d+ +loss: .* [tw]ps: ",
        names={"[tw]ps": speed(0, Speed("tokens", "one"))},
        negative_loss_is_none=True,
    ),
    Dialect(cue=r"device mesh with \[[^]]*\], \[(?P<ranks>[\d, ]+)\]"),
    Dialect(cue=r"device mesh with parallelism: (?P<ranks>pp=\d+, dp_replicate=\d+, dp_shard=\d+, cp=\d+, tp=\d+)"),
    Dialect(
        trainer="nanoGPT",
        cue=r"\biter \d+: loss \S+, time \S+ms",
        names={"time ms": speed(0, Speed("steps", seconds=1e-3, includes_evaluation=True))},
    ),
    Dialect(
        cue=r"\bstep \d+: train loss \S+, val loss \S+$",
        names={"train loss": Figure("loss", "estimated_train_loss", PART)},
    ),
    Dialect(cue=r"tokens per iteration will be: (?P<tokens>\d+)"),
    Dialect(
        trainer="modded-nanogpt",
        cue=r"train_time:\d+ms step_avg",
        names={"train time ms": speed(0, Speed("steps", seconds=1e-3, covers="run so far"))},
    ),
    # Its `iter` counts micro-batches, and `iter time` is that of one of them.
    Dialect(trainer="litgpt", cue=r"\biter \d+ (?:\| )?step \d+", names={"iter time ms": None}),
    Dialect(
        trainer="timm",
        cue=rf"Train: (?P<epoch>\d+) {_STEP_OF_EPOCH} \((?:.*/s +\(\d+s, +(?P<mean>\d+)/s\))?",
        names={"mean": speed(0, Speed("samples", covers="epoch so far"))},
    ),
    Dialect(cue=r"Training (?:in distributed mode .*, total|with a single process on) (?P<ranks>\d+)"),
    Dialect(
        trainer="torchvision",
        cue=rf"Epoch: \[(?P<epoch>\d+)\] +{_STEP_OF_EPOCH}\] +eta:",
        names={
            "(img|clips) per s": speed(0, Speed("samples", "one", leaves_out_data=True)),
            "time": figures.STEP_SECONDS,
            "data": figures.DATA_SECONDS,
        },
    ),
    Dialect(cue=r"Epoch: \[(?P<epoch>\d+)\] Total time: (?P<duration>\d+:\d+:\d+)"),
    Dialect(cue=r"Epoch: \[\d+\] Avg img/s", names={"avg img per s": figures.MEAN_RATE}),
    Dialect(cue=r"Averaged stats:|^Namespace\(", names={".*": None}),
    Dialect(cue=r"^ ?\* +Acc@1 ", held_out="test"),
    Dialect(cue=r"^Namespace\((?!.*multiprocessing_distributed)(?=.*\bdistributed=True).*\bworld_size=(?P<ranks>\d+)"),
    Dialect(
        trainer="DeepSpeed",
        cue=r"global_step=(?P<step>\d+), RunningAvgSamplesPerSec",
        names={"curr samples per sec": speed(2, Speed("samples", leaves_out_data=True))},
    ),
    Dialect(cue=r"dist_world_size=(?P<ranks>\d+)"),
    Dialect(
        trainer="DeepSpeed",
        cue="E2E latency",
        names={"cur samples per sec": speed(0, Speed("samples")), "avg samples per sec": figures.MEAN_RATE},
    ),
    Dialect(cue=r"epoch \d+ \| loss .*\| num_updates", names={"loss": _EPOCH_MEAN, "wps": None}),
    Dialect(
        trainer="fairseq",
        cue="wps.*num_updates",
        names={"wps": speed(0, Speed("tokens")), "train loss": _EPOCH_MEAN},
    ),
    Dialect(
        cue="device/samples_per_sec",  # Lightning's ThroughputMonitor
        names={
            "(train )?samples per sec": speed(0, Speed("samples")),
            "(train )?device samples per sec": speed(1, Speed("samples", "one")),
        },
    ),
    # A progress bar may count micro-batches, or epochs.
    Dialect(cue=r"%\||\d<\d|\[\d+:\d+,|━", names={f"{vocabulary.STEP_RATE}|s (it|step|batch)": None}),
    # PyTorch's ImageNet example and its many descendants print each value with its mean over the epoch.
    Dialect(
        cue=rf"\[(?P<epoch>\d+)(?:/\d+)?\] ?{_STEP_OF_EPOCH}\](?:.*?\b(?:Time|Batch):? +\d+ \( *(?P<mean>\d+)\))?",
        names={"mean": speed(1, Speed("steps", seconds=1, covers="epoch so far"))},
    ),
    Dialect(cue=r"^\[(?P<epoch>\d+), +(?P<step>\d+)\] loss"),
    Dialect(cue=rf"(?i)(?<![\w/])step{_BRACKET}(?P<number>\d+)\b(?!\.\d)", names={"number": vocabulary.STEP}),
    Dialect(cue=rf"(?i)(?<![\w/])iter(?:ation)?{_BRACKET}(?P<number>\d+)\b(?!\.\d)", names={"number": vocabulary.ITER}),
    Dialect(cue=rf"(?i)(?<![\w/])batch{_BRACKET}(?P<number>\d+)\b(?!\.\d)", names={"number": vocabulary.BATCH}),
    Dialect(cue=rf"(?i)\bepoch{_BRACKET}(?P<epoch>\d+)"),
    Dialect(cue=r"(?i)\brank(?P<rank>\d+)"),
]


@functools.cache
def _cues() -> list[re.Pattern[str]]:
    return [re.compile(dialect.cue) for dialect in DIALECTS]


def dialects_in(text: str) -> list[tuple[Dialect, re.Match[str]]]:
    """Returns the rows whose cues are in `text`, each with its match. Where they disagree, the first is right."""
    return [(dialect, found) for dialect, cue in zip(DIALECTS, _cues(), strict=True) if (found := cue.search(text))]
