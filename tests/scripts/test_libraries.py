"""Scripts that use the real libraries give under raydp what they give under torchrun."""

import pytest

from raydp.core.metric import stored_name
from tests.support.helpers import history
from tests.support.libraries import CASES, SCRIPTS, named_faults, own_clock, printed_value, under_torchrun

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", CASES)
def test_the_metric_the_steps_and_the_batch_are_the_scripts_own(sweep, stored, client, tmp_path, name):
    case = CASES[name]
    result = sweep(**case.keys(), sweep={"devices": [1, 2]})
    for trial in result.trials:
        assert trial.status == "finished", trial.reason
        output, metrics = stored(trial), trial.metrics
        assert metrics[stored_name(case.metric)] == pytest.approx(printed_value(case, output), abs=1e-12)
        assert metrics["steps"] == own_clock(output)[0] == len(history(client, trial.run_id))
        assert metrics["measured_batch_size"] == 16 * case.micro_batches
        assert ("batch_mismatch" in trial.caveats) == (case.micro_batches > 1)
        each = int(metrics["steps"]) // (3 if name == "nanoGPT" else 2)
        assert list(history(client, trial.run_id, stored_name(case.metric)))[:2] == [each, 2 * each]
        assert ("sec_per_epoch" in metrics) == ("step_ms/data" in metrics) == (name != "nanoGPT")
        assert min(metrics[f"step_ms/{part}"] for part in ("forward", "backward", "optimizer")) > 0
    assert metrics["step_ms/allreduce"] > 0 and "scaling_efficiency" in metrics
    assert all(fault.startswith("slow_") for fault in named_faults(result.answer))  # as a busy machine may be

    batch = 16 if case.flag == "{batch_size}" else 8
    theirs = under_torchrun(f"{SCRIPTS / case.file} --batch {batch} --lr {case.lr}", 2, tmp_path)
    assert (printed_value(case, theirs), own_clock(theirs)[0]) == (printed_value(case, output), metrics["steps"])
