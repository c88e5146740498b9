"""The probe counts the steps and samples of many kinds of loop, and changes none of their results."""

import json
import subprocess
import sys

import pytest

from raydp.executors.script_steps import ScriptSteps
from raydp.probe.channel import MESSAGES_FILE
from tests.support.helpers import ROOT

LOOPS = """plain workers_and_a_collate_that_hides_the_batch a_stream_of_dicts no_loader reentrant_checkpoints a_teacher
a_closure a_gan a_gan_with_no_loader a_scaler_that_skips a_scaler_and_a_fused_optimizer a_new_optimizer_for_each_step
evaluating_and_saving_with_a_batch_fetched_ahead a_look_at_the_first_batch losses_added_up_before_backward
a_batch_cut_by_hand adversarial_examples sequence_first saving_in_a_pool gradients_of_other_data_at_the_end""".split()  # noqa: SIM905
EVALUATIONS = {  # with the seconds that each sleeps between its steps
    "a_slow_evaluation_after_each_step": 0.7,
    "a_slow_evaluation_after_each_step_with_no_loader": 0.14,
    "one_slow_evaluation_with_gradients_on": 0.1,
}


def run_loops(folder, *names):
    """Returns a function that gives the steps and the facts of a loop, once its weights have proved unchanged."""
    words = [sys.executable, "-m", "tests.support.probed_loops", folder, *names]
    errors = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    assert "Traceback" not in errors and "_dynamo" not in errors, errors

    def told(name):
        assert (folder / name / "with").read_text() == (folder / name / "without").read_text()
        messages = list(map(json.loads, (folder / name / MESSAGES_FILE).read_text().splitlines()))
        facts = {key: value for kind, content in messages if kind == "facts" for key, value in content.items()}
        return [step for kind, content in messages if kind == "steps" for step in content["steps"]], facts

    return told


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    return run_loops(tmp_path_factory.mktemp("probe"), *LOOPS, *EVALUATIONS, "parameters_that_cannot_be_listed")


@pytest.mark.parametrize("name", LOOPS)
def test_three_steps_of_8_8_and_6_samples(told, name):
    steps, facts = told(name)
    assert [step["samples"] for step in steps] == [8, 8, 6]
    assert not any(map(facts.get, ("broken", "keeps_gradients", "left_in_eval_mode", "same_order")))


def test_an_epoch_is_that_of_the_loader_that_the_steps_train_on(told):
    assert told("gradients_of_other_data_at_the_end")[1]["loader_length"] == 3


def test_a_scaled_loss_is_reported_as_it_was_before_scaling(told):
    assert all(0 < step["loss"] < 10 for step in told("a_scaler_that_skips")[0])


def test_evaluations_and_saves_are_counted(told):
    steps, _ = told("evaluating_and_saving_with_a_batch_fetched_ahead")
    assert all(step["inferences"] >= 5 and step["saves"] == 1 for step in steps)


@pytest.mark.parametrize("name", EVALUATIONS)
def test_an_evaluation_is_off_the_clock(told, name):
    reported, steps = told(name)[0], ScriptSteps(1)
    whole = sum(sum(step["seconds"]) for step in reported)
    *_, window = *steps.add([reported], [0]), *steps.window()
    assert sum(window.seconds) <= whole - EVALUATIONS[name] and any(window.steady) and set(window.samples) == {22}


def test_the_losses_of_micro_batches_add_up(told):
    assert [step["loss"] for step in told("a_batch_cut_by_hand")[0]] == [3.0] * 3


def test_a_failure_of_the_probe_is_reported_and_the_script_goes_on(told):
    assert told("parameters_that_cannot_be_listed") == ([], {"broken": "NotImplementedError: not here"})


@pytest.mark.slow
def test_compiled_models_and_steps(tmp_path):
    told = run_loops(tmp_path, "compiled", "a_compiled_step")
    for name in ("compiled", "a_compiled_step"):
        steps, facts = told(name)
        assert [step["samples"] for step in steps] == [8, 8, 6] and steps[0]["compiled"] and "broken" not in facts
    assert not told("compiled")[0][1]["compiled"]
