"""The answer names the mistakes that are planted in a script. Those that do not hide each other share a run."""

import pytest

from tests.support.libraries import SCRIPTS

WORDS = {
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


def named(result):
    return {fault for fault, words in WORDS.items() if words in " ".join(result.answer)}


def planted(sweep, faults, /, flag="{batch_per_device}", **keys):
    command = f"{SCRIPTS}/plain_ddp.py --batch {flag} --lr {{lr}} --samples 400 --faults={faults}"
    return sweep(command=command, metric="val acc", batch_size=8, lr=0.05, **keys)


def test_a_flag_for_one_device_and_four_more(sweep):
    faults = "always_sync,fixed_lr,no_set_epoch,no_train_mode"
    result = planted(sweep, faults, "{batch_size}", devices=2)
    assert named(result) >= set(faults.split(",")) and result.trials[0].caveats == ["batch_mismatch"]
    advice = (
        "had 32 samples. Its flag is for one device, so give it {batch_per_device} in place of {batch_size}. It acc"
    )
    assert advice in " ".join(result.answer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "devices"),
    [
        ("slow_loader,no_sampler,no_zero_grad", [2]),
        ("slow_rank,anomaly,own_metric", [2]),
        ("no_wrapper,slow_logging", [2]),
        ("own_shuffle,slow_evaluation", [1, 2]),
    ],
)
def test_each_fault_is_named(sweep, faults, devices):
    result = planted(sweep, faults, sweep={"devices": devices})
    by_time = {fault for fault in WORDS if fault.startswith("slow_")}  # which a busy machine may add to
    assert named(result) >= set(faults.split(",")) >= named(result) - by_time
    assert ("not_equivalent" in result.trials[-1].caveats) == ("no_sampler" in faults or "no_wrapper" in faults)
