"""Real trainers' logs. They are not part of this project: RAYDP_PUBLIC_LOGS names their folder."""

import os
import statistics
from pathlib import Path

import pytest

from raydp.analysis.comparison import compare_speeds
from raydp.logs.reading import read_log

pytestmark = pytest.mark.skipif("RAYDP_PUBLIC_LOGS" not in os.environ, reason="RAYDP_PUBLIC_LOGS is not set")

FACTS = {  # the number of losses, some of them, and some metrics
    "hf-trainer/trainer_state-checkpoint.json": (18, {20: 0.6899, 360: 0.349}, {"eval_loss": 0.389169}),
    "hf-trainer/trainer_state-long.json": (5, {401: 1.1074, 2005: 0.1504}, {"eval_g5_loss": 4.835135}),
    "hf-trainer/console-with-summary.log": (
        10,
        {20: 3.1898, 200: 2.5744},
        {"samples_per_sec": 6.885, "train_seconds": 116.1914, "mean_train_loss": 2.81973},
    ),
    "lightning/metrics-train_loss.csv": (171, {49: 0.634956, 8549: 0.0219892}, {"test_loss": 0.0322249}),
    "lightning/metrics-epoch-only.csv": (3, {3: 2.28236, 11: 1.40251}, {}),
    "megatron/llama2-7b-1node.log": (
        10,
        {1: 10.45013, 10: 9.619979},
        {"samples_per_sec": 4.955, "sec_per_step": 25.8346},
    ),
    "torchtitan/llama-one-rank.log": (8, {22: 6.225, 29: 6.1441}, {}),
    "torchtitan/qwen-two-ranks.log": (4, {37: 0.01791, 40: 0.00734}, {"tokens_per_sec_per_device": 429}),
    "torchtitan/pipeline-placeholder-loss.log": (0, {}, {"tokens_per_sec_per_device": 8}),
    "nanogpt/gpt2-char.log": (297, {0: 4.4512, 200: 2.443, 296: 2.3126}, {"sec_per_step": 0.22725}),
    "nanogpt/gpt2-bpe.log": (297, {0: 10.9766, 200: 6.6391, 296: 6.1472}, {"sec_per_step": 0.31022}),
    "nanogpt/modded-a.log": (151, {100: 5.7686, 151: 5.2043}, {"sec_per_step": 0.17051}),
    "nanogpt/modded-b.log": (151, {100: 5.2733, 151: 4.9107}, {"sec_per_step": 0.1408}),
    "timm/summary-resnet50.csv": (110, {0: 0.704541, 109: 0.00282258}, {"eval_top1": 78.07}),
    "timm/summary-vit-s.csv": (160, {0: 0.70881, 159: 0.00380713}, {"eval_top1": 79.59}),
    "timm/console-mobilenetv3.log": (9, {350: 6.732388, 750: 6.554825}, {"samples_per_sec": 426}),
    "torchvision/resnet50-8cards.log": (
        6,
        {0: 7.1621, 330: 6.8106},
        {"mean_samples_per_sec": 5060.2, "train_seconds": 278, "test_acc_1": 0.112},
    ),
    "deepspeed/chat-sft-timer.log": (0, {}, {"samples_per_sec": 171.8}),
    "deepspeed/chat-rlhf.log": (0, {}, {"mean_samples_per_sec": 16.12}),
    "tensorboard/run_.-tag-loss.csv": (20, {0: 2.815914, 19: 2.018538}, {}),
    "tensorboard/run_b-tag-loss.csv": (100, {0: 3166.907, 99: 298.8185}, {}),
    "mlperf/deepcam-64gpu.txt": (28, {10: 0.757875, 280: 0.0256665}, {"wall_samples_per_sec": 153.3}),
    "mlperf/cosmoflow-64gpu.txt": (0, {}, {"eval_error": 0.163913}),
    "other/fairseq-json.log": (40, {800_200: 1.998, 808_000: 1.993}, {}),
    "other/deit-style-log.txt": (50, {0: 5.909413, 49: 2.615595}, {"test_acc1": 85.82}),
    "other/transformer-xl.log": (60, {200: 8.99, 12_000: 3.94}, {"sec_per_step": 0.6725}),
    "other/litgpt-iter-and-step.log": (7, {220: 1.5947}, {}),
    "other/pointcept-batch-time.log": (6, {101: 1.0784, 106: 0.8514}, {}),
}


def runs(name):
    return read_log(Path(os.environ["RAYDP_PUBLIC_LOGS"], "trainers", name))[0]


@pytest.mark.parametrize("name", FACTS)
def test_losses_and_metrics(name):
    (run,), (count, losses, metrics) = runs(name), FACTS[name]
    assert len(run.losses) == count and {step: run.losses[step] for step in losses} == pytest.approx(losses, rel=1e-5)
    assert {each: run.metrics[each] for each in metrics} == pytest.approx(metrics, rel=1e-3)


def test_the_other_facts():
    def run(name):
        return runs(name)[0]

    state, titan = run("hf-trainer/trainer_state-checkpoint.json"), run("torchtitan/llama-one-rank.log")
    assert (len(state.curves["eval_loss"]), state.rates) == (3, {})
    assert (titan.rates[22], titan.rate_unit) == (193_831, "tokens/s per device")
    steady = run("torchvision/resnet50-8cards.log").metrics["samples_per_sec"]
    assert steady == pytest.approx(5540 * (1 - 0.002 / 0.7), rel=2e-3)  # with the wait for data
    char = run("nanogpt/gpt2-char.log")
    assert char.curves["estimated_train_loss"][200] == 2.4314
    assert 1000 / statistics.median(char.rates.values()) == pytest.approx(227.25, abs=0.01)
    a, b = run("nanogpt/modded-a.log"), run("nanogpt/modded-b.log")
    assert (len(a.curves["val_loss"]), round(compare_speeds([a], [b], 0.02).ratio, 2)) == (2, 1.21)
    assert list(run("deepspeed/chat-sft-timer.log").rates) == list(range(10, 401, 10))
    rlhf = run("deepspeed/chat-rlhf.log")
    assert (len(rlhf.rates), rlhf.curves["act_loss"][0], rlhf.curves["cri_loss"][0]) == pytest.approx(
        (24, 0.209961, 0.120422), rel=1e-5
    )
    assert rlhf.metrics["samples_per_sec"] < 18
    cosmoflow = run("mlperf/cosmoflow-64gpu.txt")
    assert (
        len(cosmoflow.curves["eval_error"]),
        cosmoflow.curves["epoch_seconds"][1],
        cosmoflow.rates[1],
    ) == pytest.approx((10, 324.7, 807), rel=1e-3)
    chart = runs("wandb/chart-export-8-runs.csv")
    assert [len(each.losses) for each in chart] == [30] * 8
    assert (chart[0].losses[0], chart[0].losses[29]) == pytest.approx((25.48284, 3.925557))
