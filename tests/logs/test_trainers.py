"""Logs with made-up figures, in the words of the code that each trainer prints them with."""

import json
import math

import pandas
import pytest

from raydp.core.errors import InputError
from tests.logs.helpers import only, read
from tests.support import log_samples as samples

approx = pytest.approx


def trainer_history(steps=120, every=20, epochs=2):
    history = [
        {"loss": 100 / step, "grad_norm": math.nan, "epoch": step * epochs / steps, "step": step}
        for step in range(every, steps + 1, every)
    ]
    history.insert(
        3, {"eval_loss": 7.5, "eval_bleurt": 0.25, "eval_samples_per_second": 900.0, "epoch": 1.0, "step": 60}
    )
    summary = {
        "train_runtime": 30.0,
        "train_samples_per_second": steps * 16 / 30,
        "train_steps_per_second": round(steps / 30, 3),
    }
    return [*history, summary | {"train_loss": 9.75, "epoch": float(epochs), "step": steps}]


def trainer_console(history, as_text=False, bar=""):
    def shown(name, value):
        return f"{value:.4g}" if as_text else round(value, 2) if name == "epoch" else value

    return "".join(f"{bar}{ {name: shown(name, each[name]) for name in each if name != 'step'} }\n" for each in history)


TRAINER_LOSSES = {step: 100 / step for step in range(20, 121, 20)}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"best_metric": 0.5, "log_history": trainer_history(), "eval_loss": 3}, indent=2),
        json.dumps({"log_history": trainer_history()}),
        json.dumps(trainer_history(), indent=4),
        "\n".join(map(json.dumps, trainer_history())) + "\n",
        "```json\n" + json.dumps({"log_history": trainer_history()}, indent=2) + "\n```\n",
        pandas.DataFrame(trainer_history()).to_csv(),
        trainer_console(trainer_history()),
        trainer_console(trainer_history(), as_text=True),
        trainer_console(trainer_history(), bar="\r 5%|▌    | 6/120 [00:01<00:19,  4.00it/s]"),
    ],
    ids=[
        "state",
        "on one line",
        "array",
        "JSON Lines",
        "pasted",
        "CSV",
        "console",
        "console of version 5",
        "after a bar",
    ],
)
def test_the_trainers_closing_mean_is_no_loss_and_its_evaluation_is_no_speed(text):
    run = only(text)
    assert run.losses == approx(TRAINER_LOSSES, rel=1e-3) and run.curves.keys() == {"eval_loss", "eval_bleurt"}
    expected = {"mean_train_loss": 9.75, "samples_per_sec": 64, "train_seconds": 30, "eval_loss": 7.5}
    assert run.metrics.items() >= expected.items()


def test_the_trainers_table_of_metrics_changes_nothing():
    table = "***** train metrics *****\n  train_loss     =       9.75\n  train_runtime  = 0:00:30.00\n"
    assert only(trainer_console(trainer_history()) + table) == only(trainer_console(trainer_history()))


def test_the_trainers_steps_are_worked_out_only_if_one_spacing_fits():
    assert list(only(trainer_console(trainer_history(steps=130))).losses) == list(TRAINER_LOSSES)
    for history in (trainer_history()[:-1], trainer_history(steps=100_900, every=25_000, epochs=1)):
        run = only(trainer_console(history))
        assert run.axis == "report" and list(run.losses)[:2] == [1, 2] and "numbered from 1" in " ".join(run.notes)


def test_a_trainer_that_stopped_early_is_not_credited_with_the_steps_that_it_planned():
    *history, summary = trainer_history()
    planned = summary | {"train_samples_per_second": 640, "train_steps_per_second": 40}
    assert only(json.dumps([*history, planned])).metrics["samples_per_sec"] == approx(64)


def test_an_array_of_any_length_is_read_as_far_as_it_goes():
    text = json.dumps([{"step": step, "train": {"loss": step + 0.5}} for step in range(9000)])
    assert only(text).losses == {step: step + 0.5 for step in range(9000)}
    (run,), skipped = read(text[:-6])
    assert max(run.losses) == 8998 and "JSON ends" in skipped[0]


def test_lightning_prefers_the_loss_of_a_step_to_that_of_an_epoch():
    rows = ["0,,4,,2.5,,", "0,,9,,2.25,,", ",,0,,,,8", "0,,9,,,7.5,", "0,,9,2.4,,,", "1,0.1,9,,,,", "1,,14,,2.0,,"]
    run = only(
        "\n".join(["epoch,lr-Adam,step,train_loss_epoch,train_loss_step,val_loss_epoch,val_loss_step", *rows, ""])
    )
    assert run.losses == {4: 2.5, 9: 2.25, 14: 2}
    assert run.curves == {"train_loss_epoch": {9: 2.4}, "val_loss_epoch": {9: 7.5}}


def test_megatron_gives_samples_per_second_without_its_first_step():
    evaluation = " validation loss at iteration 30 | lm loss value: 7.500000E+00 | lm loss PPL: 1.808042E+03 | \n"
    run = only(samples.megatron(ranks=8) + evaluation)
    assert (run.ranks, run.facts["batch_size"], run.losses[30]) == (8, "128", approx(1 / 3))
    assert run.curves == {"validation_lm_loss_value": {30: 7.5}, "validation_lm_loss_ppl": {30: 1808.042}}
    assert (run.metrics["samples_per_sec"], run.metrics["sec_per_step"]) == approx((256, 0.5))
    for options, message in (({"ranks": 16}, "shows 8 ranks"), ({"batch_size": 64}, "shows a batch of 128")):
        with pytest.raises(InputError, match=message):
            read(samples.megatron(ranks=8), **options)


def timer_line(step, rate):
    rates = f"RunningAvgSamplesPerSec=1.5, CurrSamplesPerSec={rate}, MemAllocated=3.96GB\n"
    return f"[2031-01-02 03:04:05,678] [INFO] [timer.py:260] epoch=0/micro_step={4 * step}/global_step={step}, {rates}"


def test_megatron_deepspeed_is_one_run_whose_speed_is_that_of_the_whole_step():
    lines = [samples.megatron_line(step, 2.5, 0.5).replace("(ms)", "(s)") for step in range(1, 9)]
    extra = " samples per second: 256.000 | tokens per gpu per second (tgs): 999.000 | TFLOPs: 25.55 |\n"
    run = only("".join(timer_line(step, 300.0) + line[:-1] + extra for step, line in enumerate(lines, 1)))
    assert (len(run.losses), run.metrics["samples_per_sec"]) == (8, approx(256))


def test_deepspeeds_timer_counts_other_steps_than_the_script_does():
    text = "Attempted loss scale: 65536, reducing to 32768\n"
    for step in range(1, 41):
        text += f"Epoch: 0, Step: {step}, Rank: 0, loss = 2.5\n" + (timer_line(step // 4, 171.5) * (step % 4 == 0))
    run = only(text)
    assert (run.losses, run.rates) == (dict.fromkeys(range(1, 41), 2.5), dict.fromkeys(range(1, 11), 171.5))


@pytest.mark.parametrize(
    "mesh",
    [
        "Building 2-D device mesh with ['pp', 'dp_shard'], [2, 4]",
        "Building device mesh with parallelism: pp=2, dp_replicate=1, dp_shard=4, cp=1, tp=1, ep=2",
    ],
)
def test_torchtitans_speed_is_one_devices_and_a_pipeline_stage_has_no_loss(mesh):
    stages = [
        samples.torchtitan_line(step, loss, rank=rank) for step in (1, 2, 3) for rank, loss in ((0, -step), (7, 2.5))
    ]
    validation = "[rank7]:[titan] INFO - validate step:  3  loss:  7.5000  memory:  1.41GiB(1.79%)  tps: 99,999\n"
    run = only("".join(stages) + validation)
    assert (run.losses, run.curves) == ({1: 2.5, 2: 2.5, 3: 2.5}, {"validate_loss": {3: 7.5}})
    assert run.rate_unit == "tokens/s per device" and run.metrics["tokens_per_sec_per_device"] == approx(12_345)
    assert only("".join(stages[::2])).losses == {}
    for run in (only(f"{mesh}\n" + "".join(stages)), only("".join(stages), ranks=8)):
        assert (run.ranks, run.rate_unit, run.metrics["tokens_per_sec"]) == (8, "tokens/s", approx(8 * 12_345))


def nanogpt(steps=21):
    text = ""
    for step in range(steps):
        text += f"step {step}: train loss 9.0000, val loss 7.5000\n" * (step % 10 == 0)
        text += f"iter {step}: loss 2.5000, time {250 if step % 10 else 20_000:.2f}ms, mfu -100.00%\n"
    return text


def test_nanogpts_estimate_is_kept_apart_and_its_evaluation_is_off_the_clock():
    for run in read(nanogpt() * 2)[0]:
        assert run.losses == dict.fromkeys(range(21), 2.5) and run.metrics["sec_per_step"] == approx(0.25)
        assert run.curves == {"estimated_train_loss": {0: 9, 10: 9, 20: 9}, "val_loss": {0: 7.5, 10: 7.5, 20: 7.5}}
    assert only("tokens per iteration will be: 491,520\n" + nanogpt()).metrics["tokens_per_sec"] == approx(4 * 491_520)
    assert only(nanogpt(), batch_size=480).metrics["samples_per_sec"] == approx(1920)


def test_modded_nanogpts_clock_is_cumulative_and_is_reset_after_the_warm_up():
    clock = {step: 900 * step if step <= 10 else 150 * (step - 10) for step in range(1, 31)}
    run = only(
        "".join(f"step:{step}/99 train_loss:2.5000 train_time:{ms}ms step_avg:nanms\n" for step, ms in clock.items())
    )
    assert (list(run.rates), run.metrics["sec_per_step"]) == (list(range(11, 31)), approx(0.15))


@pytest.mark.parametrize(
    "line",
    [
        "iter {iter} | step {step}: loss 2.5000, iter time: 90.00 ms (optimizer.step)",
        "Epoch 1 | iter {iter} step {step} | loss train: 2.500, val: n/a | iter time: 90.00 ms (step)",
    ],
)
def test_litgpts_iter_counts_micro_batches(line):
    text = "".join(line.format(iter=8 * step, step=step) + "\n" for step in (1, 2, 3))
    run = only(text + "iter 24: val loss 7.5000, val time: 999.00 ms\n")
    assert (run.losses, run.curves, run.rates) == ({1: 2.5, 2: 2.5, 3: 2.5}, {"val_loss": {3: 7.5}}, {})


def test_timms_speed_comes_from_its_running_mean_and_its_scores_from_the_last_batch():
    text = "Training in distributed mode with multiple processes, 1 device per process.Process 0, total 4.\n"
    for epoch in (0, 1):
        for step in range(0, 500, 50):
            mean = (30 * (epoch == 0) + 0.5 * (step + 1)) / (step + 1)
            times = f"Time: 0.100s, 2560.00/s  ({mean:.3f}s, {256 / mean:>7.2f}/s)"
            text += f"Train: {epoch} [{step:>4d}/500 ({step // 5:>3}%)]  Loss: 2.50 (9.00)  {times}  LR: 1.000e-02\n"
        for suffix, top1 in (("", 70), (" (EMA)", 60)):
            for batch, mean in ((0, 1), (48, top1)):
                text += f"Test{suffix}: [{batch:>4d}/48]  Loss:   9.000 ( 7.500)  Acc@1:  99.000 ({mean:>7.3f})\n"
    run = only(text)
    assert (run.ranks, run.losses) == (4, dict.fromkeys(range(0, 1000, 50), 2.5))
    assert run.metrics == approx(
        {"samples_per_sec": 512, "test_loss": 7.5, "test_acc_1": 70, "test_ema_loss": 7.5, "test_ema_acc_1": 60},
        rel=1e-3,
    )
    assert "test_loss" not in only(text[: text.index("Test: [  48")]).metrics


def test_timms_summary_goes_on_after_a_second_header():
    header = "epoch,train_loss,eval_loss,eval_top1,lr\n"
    run = only(f"{header}0,2.5,7.5,10.0,0.1\n{header}1,2.0,7.0,20.0,0.1\n")
    assert (run.axis, run.losses, run.curves["eval_top1"]) == ("epoch", {0: 2.5, 1: 2}, {0: 10, 1: 20})


def test_torchvisions_rate_is_one_devices_and_gets_the_wait_for_data():
    text = ""
    for epoch, total in enumerate(("0:05:00", "0:04:10")):
        for step in range(0, 100, 10):
            values = "lr: 0.1  img/s: 800.0  loss: 2.5000 (9.0000)  acc1: 0.0000 (0.1326)  time: 0.8000  data: 0.1000"
            text += f"Epoch: [{epoch}]  [{step:3}/100]  eta: 0:06:47  {values}  max mem: 9000\n"
        text += (
            f"Epoch: [{epoch}] Total time: {total}\nTest:   [ 0/14]  eta: 0:00:03  loss: 6.9 (6.9)  acc1: 1.0 (1.0)\n"
        )
        text += f"Test:  Acc@1 {50 + epoch}.000 Acc@5 90.000\n"
    run = only("Namespace(batch_size=32, world_size=8, rank=0, distributed=True)\n" + text)
    assert run.losses == dict.fromkeys(range(0, 200, 10), 2.5) and run.curves["test_acc_1"] == {90: 50, 190: 51}
    expected = {"samples_per_sec_per_device": 700, "samples_per_sec": 5600, "sec_per_epoch": 250, "train_seconds": 550}
    assert run.metrics == approx(expected | {"test_acc_1": 51, "test_acc_5": 90})
    assert "Some copies" in only(text[: text.index("Epoch: [0] Total")]).notes[0] and len(run.notes) == 1
    assert only(text + "Epoch: [1] Avg img/s: 690.0\n", ranks=8).metrics["samples_per_sec"] == approx(700)


def mllog(seconds, key, value=None, **metadata):
    event = {"namespace": "", "time_ms": 10**12 + 1000 * seconds, "key": key, "value": value, "metadata": metadata}
    return f":::MLLOG {json.dumps(event)}\n"


@pytest.mark.parametrize("counter", [lambda step: {"step_num": step}, lambda step: {"samples_count": 128 * step}])
def test_mlperfs_speed_leaves_out_evaluation(counter):
    text = mllog(0, "global_batch_size", 128) + mllog(0, "number_of_ranks", 64) + mllog(0, "eval_samples", 99)
    for step in range(10, 101, 10):
        text += mllog(step / 2 + 45 * (step > 50), "train_loss", 2.5, **counter(step))
        if step == 50:
            text += mllog(25, "eval_start") + mllog(70, "eval_accuracy", 0.5, **counter(step)) + mllog(70, "eval_stop")
    run = only(text)
    assert (run.ranks, list(run.losses), run.curves) == (64, list(range(10, 101, 10)), {"eval_accuracy": {50: 0.5}})
    assert (run.metrics["samples_per_sec"], run.metrics["wall_samples_per_sec"]) == approx((256, 128))


@pytest.mark.parametrize(("stride", "rates"), [(1, {0: 10, 1: 10}), (5000, {})])
def test_mlperfs_epochs_give_a_speed_only_if_they_are_whole_epochs(stride, rates):
    text = mllog(0, "train_samples", 1000)
    for count, seconds in enumerate((100, 100, 30)):
        start, epoch = 200 * count, {"epoch_num": count * stride}
        text += mllog(start, "epoch_start", **epoch) + mllog(start + seconds, "eval_start")
        text += (
            mllog(start + 150, "eval_stop")
            + mllog(start + 151, "epoch_stop")
            + mllog(start + 151, "eval_error", 0.5, **epoch)
        )
    run = only(text)
    assert (run.rates, run.losses, len(run.curves["eval_error"])) == (approx(rates), {}, 3)


@pytest.mark.parametrize(
    ("name", "losses", "curves"),
    [
        ("run-version_0-tag-train_loss (1).csv", {10: 2.5, 20: 2, 30: 1.5}, []),
        ("run-validation-tag-epoch_loss.csv", {}, ["validation_epoch_loss"]),
        ("run-Loss_val-tag-Loss.csv", {}, ["val_loss"]),
        ("run_.-tag-Accuracy_test.csv", {}, ["accuracy_test"]),
    ],
)
def test_tensorboards_export_is_named_by_its_file(name, losses, curves):
    run = only("Wall time,Step,Value\n1000.5,10,2.5\n1005.5,20,2.0\n1010.5,30,1.5\n", name)
    assert (run.losses, list(run.curves), run.metrics["steps_per_sec"]) == (losses, curves, approx(2))


def test_each_line_of_a_wandb_chart_is_a_run():
    names = [
        f"{run} - {name}{end}"
        for run in ("lr 0.1", "test - b")
        for name in ("_step", "train/loss")
        for end in ("", "__MIN", "__MAX")
    ]
    rows = [
        ["trainer/global_step", *names],
        [10, 1, 1, 1, 2.5, 0, 9, *[""] * 6],
        [20, 2, 2, 2, 2, 0, 9, 1, 1, 1, 3.5, 0, 9],
    ]
    runs, _ = read("".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows))
    assert [(run.name, run.losses) for run in runs] == [
        ("log #1 lr 0.1", {10: 2.5, 20: 2}),
        ("log #2 test - b", {20: 3.5}),
    ]


def test_fairseqs_mean_over_an_epoch_is_no_steps_loss():
    records = [
        {"epoch": 1, "loss": "2.5", "wps": "9000", "num_updates": f"{step}", "loss_scale": "4"} for step in (100, 200)
    ]
    records.append({"epoch": 1, "valid_loss": "7.5", "valid_wps": "1", "valid_num_updates": "200"})
    records.append({"epoch": 1, "train_loss": "9", "train_wps": "1", "train_num_updates": "200"})
    run = only("".join(f"[train_inner][INFO] - {json.dumps(each)}\n" for each in records))
    assert (run.losses, run.metrics) == ({100: 2.5, 200: 2.5}, approx({"valid_loss": 7.5, "tokens_per_sec": 9000}))


def test_lightnings_throughput_monitor_names_both_speeds():
    rows = "".join(f"{step},100,9,800\n" for step in range(5))
    run = only(f"step,train/device/samples_per_sec,validate/samples_per_sec,train/samples_per_sec\n{rows}")
    assert (run.metrics, run.notes) == ({"samples_per_sec": approx(800)}, ("The log has no training loss.",))
    alone = only(f"step,train/device/samples_per_sec,validate/samples_per_sec,other\n{rows}")
    assert alone.metrics == {"samples_per_sec_per_device": approx(100)}
