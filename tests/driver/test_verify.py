import pytest

from raydp.commands.verify import run_verify, verdict_lines
from raydp.core.equivalence import Verdict
from raydp.driver.resolved_job import resolve_job
from raydp.job.job import load_job
from tests.support.helpers import ROOT, TOY

FLAWED = f"workload={ROOT}/tests/support/models/flawed.py:build"


def verify(job, *overrides):
    return run_verify(resolve_job(load_job(job, overrides)), None, 2)


def test_lenet_passes(warm):
    (check,) = verify("lenet", "batch_size=33")
    assert check.equivalent and (check.compared.precision, check.compared.steps) == ("fp64", 3)
    assert {each.kind for each in check.compared.largest} == {"loss", "gradient", "parameter"}


@pytest.mark.parametrize(
    ("overrides", "cause", "cured"),
    [
        ([f"workload={TOY}", "args.batch_norm=true"], "batch_norm", True),
        ([f"workload={TOY}", "args.dropout=0.5"], "randomness", True),
        ([FLAWED, "args.flaw=loss"], "loss", None),
        ([FLAWED, "args.flaw=token_mean untrained"], "loss", None),
        ([FLAWED, "args.flaw=dice"], "batch_loss", True),
        ([FLAWED, "args.flaw=mixed_samples"], "mixed_samples", True),
        ([FLAWED, "args.flaw=functional_batch_norm"], "mixed_samples", True),
        ([FLAWED, "args.flaw=reads_the_batch_size"], "mixed_samples", True),
        ([FLAWED, "args.flaw=first_batch"], "parameters", False),
        ([FLAWED, "args.flaw=unseeded"], "unseeded", False),
        ([FLAWED, "args.flaw=state"], "state", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_gets_its_cause_and_a_remedy_that_works(warm, overrides, cause, cured):
    (check,) = verify("lenet", "batch_size=8", *overrides)
    assert not check.equivalent and check.compared.verdict.causes == (cause,) and check.compared.mismatch.step == 0
    assert ("micro_batch=4" in verdict_lines([check])[-1]) == bool(cured)
    if cured is not None:  # Micro-batches would hide a wrong loss without fixing it.
        assert verify("lenet", "batch_size=8", "micro_batch=4", *overrides)[0].equivalent == cured


@pytest.mark.parametrize("draws", ["dropout", "recomputed_dropout", "attention_dropout", "sampling", "layer_drop"])
def test_random_draws_are_told_apart_from_what_they_would_hide(warm, draws):
    (alone,), (both,) = (verify("lenet", "batch_size=8", FLAWED, f"args.flaw={draws}{more}") for more in ("", " dice"))
    assert alone.compared.verdict == Verdict(causes=("randomness",))
    assert not both.compared.verdict.same_but_for_draws
    assert both.compared.verdict.causes == ("randomness", "batch_loss") or draws == "layer_drop"  # NumPy's draws stay


@pytest.mark.parametrize("flaw", ["fp32_only", "fp32_inside"])
def test_a_model_that_cannot_run_in_fp64_is_checked_in_fp32(warm, flaw):
    (check,) = verify("lenet", "batch_size=8", "devices=3", "optimizer=adam", FLAWED, f"args.flaw={flaw}")
    assert check.equivalent and check.compared.precision == "fp32"


def test_a_model_that_raises_is_not_passed(warm):
    (check,) = verify("lenet", "batch_size=8", f"workload={TOY}", "args.fault=raise", "args.at_step=1")
    assert not check.equivalent and "the toy broke" in check.lines()[0]


@pytest.mark.slow
def test_resnet18_fails_because_of_batch_norm(warm):
    """It passes with `micro_batch`. The manual has that command, so `test_docs.py` runs it."""
    (check,) = verify("resnet18-quick", "batch_size=8")
    assert check.compared.verdict.causes == ("batch_norm",)
