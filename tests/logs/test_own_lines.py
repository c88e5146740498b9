"""Logs in people's own words, and what they may add about them."""

import pytest

from raydp.core.errors import InputError
from tests.logs.helpers import only, read
from tests.support import log_samples as samples

approx = pytest.approx


@pytest.mark.parametrize(
    ("text", "axis", "losses"),
    [
        ("Epoch 3, Loss: 2.5\nEpoch 4, Loss: 2.0\n", "epoch", {3: 2.5, 4: 2}),
        ("Epoch [3/9] train loss: 2.5\nEpoch [4/9] train loss: 2.0\nBest loss: 0.5\n", "epoch", {3: 2.5, 4: 2}),
        ("[rank0]:epoch 3 loss 2.0\n[rank1]:epoch 3 loss 3.0\n[rank0]:epoch 4 loss 2.0\n", "epoch", {3: 2.5, 4: 2}),
        ("loss: 2.5  [   64/60000]\nloss: 2.0  [ 6464/60000]\n", "report", {1: 2.5, 2: 2}),
        ("Train Epoch: 1 [0/600 (0%)]\tLoss: 2.5\nTrain Epoch: 1 [64/600 (1%)]\tLoss: 2.0\n", "report", {1: 2.5, 2: 2}),
        ("100: loss 2.5\n200: loss 2.0\n", "report", {1: 2.5, 2: 2}),
        ("loss,val_loss\n2.5,7\n2.0,7\n", "report", {1: 2.5, 2: 2}),
        ("[1,  2000] loss: 2.5\n[2,  2000] loss: 2.0\n", "step", {2000: 2.5, 4000: 2}),
        ("Epoch [1/5], Step [100/600], Loss: 2.5\nEpoch 1 average loss: 9.0\n", "step", {100: 2.5}),
        ("Train: [1/9][101/510] Data 0.002 (0.949) Batch 0.236 (3.178) loss: 2.5\n", "step", {101: 2.5}),
        ("Tracking: loss, val_loss\niter100: loss 2.5, lr 0.1\n", "step", {100: 2.5}),
        ("step 1 loss 9.0\niter 1 loss 2.5\niter 2 loss 2.0\n", "step", {1: 2.5, 2: 2}),
        ("step 1,000 loss -2.5e-1\nstep 2,000 loss .5\n", "step", {1000: -0.25, 2000: 0.5}),
    ],
    ids=range(13),
)
def test_lines_that_people_print_themselves(text, axis, losses):
    run = only(text)
    assert (run.axis, run.losses) == (axis, losses)


@pytest.mark.parametrize(
    ("text", "curves"),
    [
        ("step 1 loss 2.5 img/s (avg): 4096\n", {}),
        ("step 1 loss 2.5\nstep 1 train/val loss: 2.0/4.0\nval acc 2.5/5.5\n", {}),
        ("step 1 loss 2.5\nval Acc: 0.7\nBest val Acc: 0.9\n", {"val_acc": {1: 0.7}}),
        (
            "step 1 loss 2.5\nTest set: Average loss: 7.5, Accuracy: 98/100 (98%)\n",
            {"test_loss": {1: 7.5}, "test_accuracy": {1: 0.98}},
        ),
        ("step 1 loss 2.5\nTest: EMA Acc@1 70.0\n", {"test_ema_acc_1": {1: 70}}),
        ("step 1 loss 2.5\n[dev] step 1 loss 7.5\n", {"dev_loss": {1: 7.5}}),
        ("step=1 loss=2.5 split=train\nstep=1 loss=7.5 split=val\n", {"val_loss": {1: 7.5}}),
        (
            '{"step": 1, "loss": 2.5, "type": "train"}\n{"step": 1, "loss": 7.5, "type": "eval"}\n',
            {"eval_loss": {1: 7.5}},
        ),
        ("step 1 t_loss 2.5 v_loss 7.5\n", {"v_loss": {1: 7.5}}),
        ("Namespace(loss_type=1, aux_loss=1, step=5)\nstep 1 loss 2.5\n", {}),
        ("[run 3fa9c2e1-77b0] step 1 loss 2.5\n", {}),
    ],
    ids=range(11),
)
def test_other_figures_are_not_mistaken_for_the_loss_or_a_score(text, curves):
    run = only(text)
    assert (run.losses, run.curves, run.rates) == ({1: 2.5}, curves, {})


def test_a_loss_of_several_parts_has_no_training_loss():
    run = only("step: 0|act_loss: 0.25|cri_loss: 0.5\nstep: 1|act_loss: -0.25|cri_loss: 0.5\n")
    assert (run.losses, run.curves["act_loss"]) == ({}, {0: 0.25, 1: -0.25})
    assert list(only("epoch,train/box_loss,train/cls_loss\n1,2.5,3.5\n").curves) == ["train_box_loss", "train_cls_loss"]
    assert only("step 1 mse_loss 2.5\n").losses == {1: 2.5}


@pytest.mark.parametrize(
    ("words", "metric", "value"),
    [
        ("ms/batch 250.00", "sec_per_step", 0.25),
        ("step time: 0.25 s", "sec_per_step", 0.25),
        ("lr 0.1 img/s 1,300", "samples_per_sec", 1300),
        ("1300.0 samples/s", "samples_per_sec", 1300),
        ("tok/sec: 1300", "tokens_per_sec", 1300),
        ("tokens/s/gpu=1300", "tokens_per_sec_per_device", 1300),
        ("1300 tok/s 35.2% MFU", "tokens_per_sec", 1300),
        ("1300.0 samples/s 0.25 s/step", "samples_per_sec", 1300),
        ("data 5000 samples/s | train 1300 samples/s", "samples_per_sec", 1300),
        ("speed: 1300 img/s (per GPU)", "samples_per_sec_per_device", 1300),
        ("per-GPU tokens/s: 100 total tokens/s: 1300", "tokens_per_sec", 1300),
        ("250ms/step", "sec_per_step", 0.25),
        ("0.25 s/it", "sec_per_step", 0.25),
        ("4.00 it/s", "sec_per_step", 0.25),
        ("steps_per_sec=4", "sec_per_step", 0.25),
        ("per-GPU throughput: 1300 samples/s", "samples_per_sec_per_device", 1300),
        ("throughput per GPU: 1300 samples/s", "samples_per_sec_per_device", 1300),
        ("1300 samples/s per GPU", "samples_per_sec_per_device", 1300),
        ("img/s: 1300 per GPU", "samples_per_sec_per_device", 1300),
        ("img/s 1300 (per device)", "samples_per_sec_per_device", 1300),
        ("1300 img/s (total)", "samples_per_sec", 1300),
        ("img/s 1300 total | lr 0.1", "samples_per_sec", 1300),
        ("iter/s: 4", "sec_per_step", 0.25),
        ("opt step: 0.01s | data time/it: 0.01s | data it/s 400 | step time: 0.25 s", "sec_per_step", 0.25),
        ("data ms/it: 10 | step ms/it: 250", "sec_per_step", 0.25),
        ("micro steps/s: 32 | steps/s: 4", "sec_per_step", 0.25),
        ("total throughput: 1300 samples/s", "samples_per_sec", 1300),
    ],
)
def test_usual_words_for_a_speed(words, metric, value):
    run = only("loaded at 9 images/s\n" + "".join(f"step {step} | loss 2.5 | {words}\n" for step in range(3)))
    assert run.metrics[metric] == approx(value) and len(run.rates) == 3
    assert ("one device or of all" in " ".join(run.notes)) == (
        metric in ("samples_per_sec", "tokens_per_sec") and "total" not in words
    )


def test_a_speed_that_several_ranks_print_waits_for_the_user_to_say_whose_it_is():
    for prefix in ("[rank{}]:", ""):
        text = "".join(f"{prefix.format(rank)}step {n} loss 2.5 img/s 300\n" for n in range(5) for rank in (0, 1))
        run = only(text, ranks=8)
        assert "samples_per_sec" not in run.metrics and "--speed-of" in " ".join(run.notes)
        for whose, total in (("one", 2400), ("all", 300)):
            run = only(text, ranks=8, speed_of=whose)
            assert run.metrics["samples_per_sec"] == approx(total) and "--speed-of" not in " ".join(run.notes)


def test_the_user_cannot_overrule_a_log_that_says_whose_speed_it_has():
    assert only(samples.megatron(), speed_of="all") == only(samples.megatron())
    for text, whose, message in (
        (samples.megatron(), "one", "the speed of all devices"),
        (samples.torchtitan_line(1, 2.5), "all", "the speed of one device"),
    ):
        with pytest.raises(InputError, match=message):
            read(text, speed_of=whose)


@pytest.mark.parametrize(
    "words",
    [
        *("tokens/s (k): 40.9", "40.9k tokens/s", "K tok/s 40.9", "tokens/s: 1.2 M"),
        *("tokens/s: 12.5 k lr: 0.001", "tokens/s: 1.2 million", "tokens/s (x1000): 12.5", "img/s 300 per node"),
        *("iter: 0.25s", "iter (s): 0.25", "step_s=0.25", "time per 100 steps: 25.0 s", "loaded images: 2.5s"),
        *("12it [00:12, 32.00it/s]", "━━━ 5/100 0:00:10 • 0:00:10 32.00it/s", "5%|▌| 5/99 [00:12<01:00, 4.00step/s]"),
        *("per-node throughput: 300 samples/s", "peak img/s 300", "50%|█| 5/10 [00:01<00:01, 4.00it/s]"),
    ],
)
def test_a_rate_in_thousands_or_of_something_else_is_not_read(words):
    assert only("".join(f"step {step} loss 2.5 {words}\n" for step in range(3))).rates == {}


@pytest.mark.parametrize(
    "words", ["| 3.0 loss 0.9 acc", "3.0 loss 0.9 acc 0.1 lr", "| 3.0 loss 90% acc (3s)", "| 3.0 loss 300 img/s"]
)
def test_a_number_that_belongs_to_the_name_after_it_is_no_loss(words):
    assert only(f"12.5 step 0 loss 9.0 time 0.25 s\nstep 1 {words}\nstep 1k loss 2.5\n").losses == {0: 9}


def test_two_losses_with_a_word_each_are_parts():
    for text in ("step 1 D loss: 0.5, G loss: 2.5\n", "step 1 D loss: 0.5\nstep 1 G loss: 2.5\n"):
        run = only(text)
        assert (run.losses, run.curves) == ({}, {"d_loss": {1: 0.5}, "g_loss": {1: 2.5}})
    assert only("step 1 batch_loss 2.5\n").losses == {1: 2.5}


@pytest.mark.parametrize(("group", "printed"), [("seconds", "0.25"), ("ms", "250")])
def test_a_pattern_may_find_a_step_time(group, printed):
    run = only(f"1 took {printed}\n2 took {printed}\n", pattern=rf"(?P<step>\d+) took (?P<{group}>\S+)", batch_size=8)
    assert (run.metrics["sec_per_step"], run.metrics["samples_per_sec"]) == approx((0.25, 32))


def test_a_batch_size_that_gives_no_speed_is_not_ignored_in_silence():
    assert "--batch-size" in " ".join(only("step 1 loss 2.5\n", batch_size=8).notes)


@pytest.mark.parametrize(("content", "message"), [(b" \n", "It is empty"), (bytes(range(256)) * 9, "is not text")])
def test_a_refusal_names_a_file_that_is_no_log_at_all(content, message):
    with pytest.raises(InputError, match=message):
        read(content)
