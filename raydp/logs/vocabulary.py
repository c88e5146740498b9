"""Tells what a number means from its name, in a line of text or at the head of a column."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal

from raydp.core.metric import direction_of, stored_name
from raydp.logs import figures
from raydp.logs.figures import DOUBTFUL, PART, PLAIN, PREFIXED, Figure, Speed, speed

Names = Mapping[str, Figure | None]  # by a pattern for a name in words; None is for a number that is ignored

HELD_OUT = "val|valid|validate|validation|validating|eval|evaluation|evaluating|test|testing"

STEP, ITER, BATCH = Figure("step", "step", 2), Figure("step", "iter", 3), Figure("step", "batch", 4)

_A_SECOND, _A_DEVICE, _A_STEP = (
    "(per )?s(ec|econd)?",
    "(per )?(gpu|device|rank)",
    "(per )?(step|it|iter|iteration|batch)",
)
_STEP_TIME = f"(step|iter|iteration|batch) time|time {_A_STEP}|dt"
_WHOSE = "((trainer|train|training|micro|local|current|cur|optimizer) )?"


def _rates(things: str, counts: Literal["samples", "tokens"]) -> Names:
    """Returns the names for so many `things` a second. Those that say whose rate it is are preferred."""
    things = f"(train )?({things})"
    rate, everyone = f"{things} {_A_SECOND}", "(total|global|overall)"
    return {
        f"{everyone} {rate}|{rate} {everyone}": speed(2, Speed(counts)),
        f"({_A_DEVICE}|local) {rate}|{rate} {_A_DEVICE}|{things} {_A_DEVICE} {_A_SECOND}": speed(
            3, Speed(counts, "one")
        ),
        rate: speed(4, Speed(counts, "unknown")),
    }


STEP_RATE = "(step|it|iter|iteration)s? per s(ec|econd)?"  # without `per`, it could be a step's time
_SPEEDS: Names = {
    **_rates("samples|images|imgs?|examples", "samples"),
    **_rates("tok(en)?s?", "tokens"),
    f"ms {_A_STEP}|({_STEP_TIME}) ms|step ms": speed(5, Speed("steps", seconds=1e-3)),
    f"s(ec)? {_A_STEP}|({_STEP_TIME}) (s|sec|seconds)": speed(5, Speed("steps", seconds=1)),
    STEP_RATE: speed(5, Speed("steps")),
}
_NOT_THE_SPEED = (  # words before one that make it a part's, an extreme, a node's, or one in other units
    "data|loader|dataloader|loading|micro|opt|optim|optimizer|fwd|forward|bwd|backward|comm|allreduce"
    "|peak|max|min|best|per node|per host|k|m|thousand|million"
)

USUAL_NAMES: Names = {
    **_SPEEDS,
    f"({_NOT_THE_SPEED}) ({'|'.join(_SPEEDS)})": None,
    "(per|best|max|total|warmup|start) (step|iter|iteration|batch|epoch)": None,
    rf"{_WHOSE}global step|(\w+ )?num updates": Figure("step", "global step", 1),
    f"{_WHOSE}step": STEP,
    f"{_WHOSE}iter(ation)?": ITER,
    "((train|current) )?epoch": figures.EPOCH,
    "rank": figures.RANK,
}

_PER_SECOND = re.compile(r"(?i)/(?=s(?:ec|econd)?\b)")
_HAS_HELD_OUT = re.compile(rf"\b({HELD_OUT}|dev|v(?= loss))\b")
_NO_SCORE = re.compile(  # settings, timings and records so far
    r"\b(scale|scaler|weights?|coeff?|factor|lambda|threshold|window|min|max|best|lowest|highest|prev|previous|target"
    r"|std|runtime|time|seconds?|sec|ms|steps|iters|epochs|samples|size|len|num|n|batch(?! loss)|batches|interval"
    r"|every|freq|split|ratio|lr|wps|wpb|bsz|throughput|memory|type)\b"
)
_PLAIN_LOSS = re.compile(r"((train|training|total|lm) )*loss( train| step| value)*")
_EPOCH_LOSS = re.compile(r"((train|training|epoch|avg|average|mean|running) )*loss( train| epoch| avg)*")
_PART_BEFORE = re.compile("aux|auxiliary|z|kl|reg|router|balance|balancing|recon|reconstruction|final")


def in_words(name: str) -> str:
    """Returns a name as lower-case words, so that `samplesPerSec` and `Samples_per_sec` are the same."""
    return " ".join(re.findall(r"[a-z\d]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower()))


def listed_meaning(names: Iterable[str], tables: Iterable[Names]) -> list[Figure | None]:
    """Returns the first entry of `tables` for one of the alternative `names`, or an empty list if there is none."""
    words = [in_words(_PER_SECOND.sub(" per ", name)) for name in names]
    for table in tables:
        for each in words:
            if found := [figure for pattern, figure in table.items() if re.fullmatch(pattern, each)]:
                return found[:1]
    return []


def is_held_out(name: str) -> bool:
    """Returns whether a name says that its figure is not of the training data."""
    return bool(_HAS_HELD_OUT.search(in_words(name)))


def held_out_metric(name: str, any_name: bool) -> Figure | None:
    """Returns the figure for an evaluation's result. Unless `any_name` will do, it has to be that of a usual metric."""
    words = in_words(name)
    is_usual = direction_of(words) is not None
    # Lightning gives a metric that ends in `_step` for each batch of an evaluation, under a step count of its own.
    if _NO_SCORE.search(words) or re.search(" step$|^train ", words) or not (any_name or is_usual):
        return None
    return Figure("held_out", stored_name(name))


def training_loss(name: str, word_before: str = "") -> Figure | None:
    """Returns the figure for a loss, or None if the name is not one's. `word_before` may or may not be part of it."""
    words, before = in_words(name), in_words(word_before)
    if "loss" not in words.split() or _NO_SCORE.search(words) or re.fullmatch("best|min|max|lowest|prev.*", before):
        return None
    whole = f"{before} {words}".strip()
    if _PART_BEFORE.fullmatch(before):
        return Figure("loss", stored_name(whole), PART)
    if _EPOCH_LOSS.fullmatch(whole) or _PLAIN_LOSS.fullmatch(whole):
        return Figure("loss", stored_name(whole), PLAIN if _PLAIN_LOSS.fullmatch(whole) else DOUBTFUL)
    if _PLAIN_LOSS.fullmatch(words) or _EPOCH_LOSS.fullmatch(words):
        return Figure("loss", stored_name(whole), PREFIXED)
    return Figure("loss", stored_name(words), PART)
