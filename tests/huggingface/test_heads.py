"""Real Hugging Face models, collators, data sets and torchmetrics, against plain loops and scikit-learn.

The libraries are imported inside the functions, as the fast tier collects this file without them.
"""

import dataclasses
import io
import itertools

import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn

from raydp.collectives.protocol import SingleProcess, gather_objects
from raydp.core.errors import InputError
from raydp.core.events import Checkpointed, Evaluated, Progress, StepTimings, TrialFinished
from raydp.core.settings import Settings
from raydp.training.batches import sample_order
from raydp.training.devices import Device
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.schedules import rate_factors
from raydp.workloads.workload import Workload
from tests.training import contract
from tests.training.groups import on_replicas
from tests.training.test_streams import events_of

pytestmark = pytest.mark.slow
SETTINGS = Settings(lr=0.05, momentum=0.9, batch_size=8, epochs=2)


def macro_f1(logits, labels):
    return f1_score(labels[labels != -100], logits.argmax(-1)[labels != -100], average="macro")


def collated(work, dataset, indices):
    return work.collate([{key: value for key, value in dataset[each].items() if key != "text"} for each in indices])


def matches_a_plain_loop(collective, device, head):
    from torchmetrics.classification import MulticlassAccuracy
    from torchmetrics.text import Perplexity

    from tests.support.models import heads

    metrics = {"f1": macro_f1, "share": MulticlassAccuracy(3 if head in ("sequence", "token") else 12, average="micro")}
    metrics |= {} if head == "sequence" else {"ppl": Perplexity(ignore_index=-100)}
    work = heads.workload(head, metrics=metrics)
    _, events = contract.run(collective, device, work, SETTINGS)

    torch.manual_seed(0)
    model, losses = heads.model(head), []
    optimizer = torch.optim.SGD(model.parameters(), SETTINGS.lr, SETTINGS.momentum)
    for indices in (indices for epoch in range(2) for indices in sample_order(23, 0, epoch).split(8)):
        optimizer.zero_grad()
        losses.append(model(**collated(work, work.train, indices.tolist())).loss)
        losses[-1].backward()
        optimizer.step()
    contract.assert_close(contract.losses_of(events), torch.stack(losses), 1e-4, "losses")

    with torch.no_grad():
        whole = model.eval()(**(batch := collated(work, work.validation, range(19))))
    logits, labels = (
        (whole.logits[:, :-1], batch["labels"][:, 1:]) if head == "causal" else (whole.logits, batch["labels"])
    )
    scores, counted = contract.last(events, Evaluated).metrics, labels != -100
    assert scores["validation_f1"] == pytest.approx(macro_f1(logits, labels))
    assert scores["validation_share"] == pytest.approx((logits.argmax(-1) == labels)[counted].float().mean().item())
    assert scores["validation_perplexity"] == pytest.approx(whole.loss.exp().item(), 1e-3)
    assert head == "sequence" or scores["validation_ppl"] == pytest.approx(scores["validation_perplexity"], 1e-4)
    assert (contract.last(events, StepTimings).tokens is None) == (head == "sequence")
    assert [note for note in events[0].notes if "left out: text" not in note] == []
    model.load_state_dict(torch.load(io.BytesIO(gather_objects(collective, events[-1].weights)[0])))


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("head", ["sequence", "token", "causal", "seq2seq"])
def test_each_head_on_any_device_count(pool, head, size):
    assert not (failures := on_replicas(pool, size, "gloo", matches_a_plain_loop, head)), failures[0]


def merges_torchmetrics(collective, device, samples):
    import torchmetrics as tm
    from scipy.stats import pearsonr, spearmanr

    torch.manual_seed(0)
    data = contract.classes(samples)
    data.tensors[1][:3] = torch.arange(3)
    metrics = {
        "auc": tm.AUROC("multiclass", num_classes=3),
        "f1": tm.F1Score("multiclass", num_classes=3, average="macro"),
    }
    metrics["error"] = 1 - tm.Accuracy("multiclass", num_classes=3)
    trainer, events = contract.run(collective, device, contract.workload(data=data, metrics=metrics), SETTINGS)
    logits, labels = trainer.model.cpu()(data.tensors[0]).detach(), data.tensors[1]
    scores = contract.last(events, Evaluated).metrics
    assert scores["test_auc"] == pytest.approx(roc_auc_score(labels, logits.softmax(1), multi_class="ovr"))
    assert scores["test_f1"] == pytest.approx(macro_f1(logits, labels))
    assert scores["test_error"] == pytest.approx(1 - scores["test_accuracy"], abs=1e-6)

    data = torch.utils.data.TensorDataset(data.tensors[0], values := data.tensors[0][:, 0].sin())
    metrics = {
        "rmse": tm.MeanSquaredError(squared=False),
        "pearson": tm.PearsonCorrCoef(),
        "rank": tm.SpearmanCorrCoef(),
    }
    work = contract.workload(lambda: nn.Sequential(nn.Linear(6, 1), nn.Flatten(0)), data, nn.MSELoss(), metrics=metrics)
    trainer, events = contract.run(collective, device, work, SETTINGS)
    outputs, scores = trainer.model.cpu()(data.tensors[0]).detach(), contract.last(events, Evaluated).metrics
    assert scores["test_rmse"] == pytest.approx(scores["test_loss"] ** 0.5, 1e-5)
    assert scores["test_pearson"] == pytest.approx(pearsonr(outputs, values)[0], abs=1e-4)
    assert scores["test_rank"] == pytest.approx(spearmanr(outputs, values)[0], abs=1e-4)


@pytest.mark.parametrize("samples", [29, 4])  # the second leaves a rank with none
def test_torchmetrics_states_are_merged_over_the_ranks(pool, samples):
    assert not (failures := on_replicas(pool, 3, "gloo", merges_torchmetrics, samples)), failures[0]


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask, labels):
        return self.inner(input_ids=input_ids, attention_mask=attention_mask, labels=labels)


@pytest.mark.parametrize("wrap", [lambda model: model, Wrapper], ids=["bare", "wrapped"])
def test_a_pretrained_model_is_read_once_for_a_seed_and_trains_with_dropout(tmp_path, wrap):
    from transformers import AutoModelForSequenceClassification

    from tests.support.models import heads

    heads.model("sequence", dropout=0.3).bert.save_pretrained(tmp_path)
    reads = []

    def model():
        reads.append(torch.initial_seed())
        return wrap(AutoModelForSequenceClassification.from_pretrained(tmp_path))

    loaded = LoadedWorkload(heads.workload("sequence", model=model), Device(1), 0)
    first, other, again = (events_of(loaded, dataclasses.replace(SETTINGS, seed=seed)) for seed in (0, 1, 0))
    assert reads == [0, 1]
    assert (
        contract.losses_of(first).tolist() == contract.losses_of(again).tolist() != contract.losses_of(other).tolist()
    )
    fresh = loaded.examined(dataclasses.replace(SETTINGS, seed=1)).new_model()
    assert all(module.training for module in fresh.modules())
    torch.manual_seed(1)
    torch.testing.assert_close(fresh.state_dict(), (plain := model()).state_dict())
    plain.load_state_dict(torch.load(io.BytesIO(contract.last(first, TrialFinished).weights)))


def test_a_model_with_a_closure_for_a_hook_is_never_copied():
    from tests.support.models import heads

    def model():
        made = heads.model("sequence")
        made.classifier.register_forward_hook(lambda *_: setattr(made, "was_called", True))
        return made

    trainer, _ = contract.run(SingleProcess(), Device(1), heads.workload("sequence", model=model), SETTINGS)
    assert trainer.model.was_called


def test_the_recipe_is_that_of_the_trainer(tmp_path):
    import transformers

    from tests.support.models import heads

    for schedule, name, options in [("linear", "linear", {}), ("cosine", "cosine_with_min_lr", {"min_lr_rate": 0.1})]:
        arguments = transformers.TrainingArguments(
            tmp_path,
            learning_rate=1,
            weight_decay=0.1,
            warmup_steps=0.12,
            lr_scheduler_type=name,
            lr_scheduler_kwargs=options,
        )
        theirs = transformers.Trainer(heads.model("seq2seq"), arguments)
        theirs.create_optimizer_and_scheduler(30)
        settings = Settings(
            lr=1, steps=30, schedule=schedule, warmup_ratio=0.12, min_lr_ratio=options.get("min_lr_rate")
        )
        expected = [theirs.lr_scheduler.lr_lambdas[0](step) for step in range(30)]
        assert [rate_factors(settings, None)(step) for step in range(30)] == pytest.approx(expected)
    settings = Settings(optimizer="adamw", weight_decay=0.1, no_decay=True, steps=1)
    ours, _ = contract.run(SingleProcess(), Device(1), heads.workload("seq2seq"), settings)
    groups = [
        [(each["weight_decay"], [p.shape for p in each["params"]]) for each in side.optimizer.param_groups]
        for side in (ours, theirs)
    ]
    assert groups[0] == groups[1]


def streams_and_resumes(collective, device, shuffled, sharded, workers):
    from datasets import Dataset

    from tests.support.models import heads

    stream = Dataset.from_list(list(heads.rows("causal", 50, 0))).to_iterable_dataset(num_shards=5)
    stream = stream.shuffle(seed=0, buffer_size=12, max_buffer_input_shards=1) if shuffled else stream
    loaded = LoadedWorkload(heads.workload("causal", train=stream), device, workers)
    settings = dataclasses.replace(SETTINGS, checkpoint_seconds=1e-9, shard_stream=sharded)
    whole = events_of(loaded, settings, collective)
    tokens = sum(len(row["input_ids"]) - 1 for row in heads.rows("causal", 50, 0))
    assert sum(each.tokens for each in whole if isinstance(each, StepTimings)) == 2 * tokens
    if not sharded:
        alone = events_of(loaded, settings)
        contract.assert_close(contract.losses_of(whole), contract.losses_of(alone), 1e-4, "losses")
    checkpoints = gather_objects(collective, [each for each in whole if isinstance(each, Checkpointed)])[0]
    for checkpoint in itertools.islice(checkpoints, 1, None, 4):
        rest = events_of(loaded, settings, collective, checkpoint.state)
        assert next(each for each in rest if isinstance(each, Progress)).first_step == checkpoint.step
        assert torch.equal(contract.losses_of(rest), contract.losses_of(whole)[checkpoint.step :])


@pytest.mark.parametrize(("shuffled", "sharded", "workers"), [(False, False, 0), (True, False, 1), (True, True, 2)])
def test_a_streaming_data_set(pool, shuffled, sharded, workers):
    assert not (failures := on_replicas(pool, 2, "gloo", streams_and_resumes, shuffled, sharded, workers)), failures[0]


def test_take_and_skip_keep_the_validation_set_out_of_the_training(tmp_path):
    from datasets import Dataset

    rows = [{"number": number} for number in range(160)]
    stream = Dataset.from_list(rows).to_iterable_dataset(num_shards=16).shuffle(seed=0, buffer_size=20)
    held_out, seen = list(stream.take(40)), []

    def step(model, batch):
        seen.extend(batch["number"].tolist() if model.training else [])
        return model(batch["number"][:, None] / 160).square()

    work = Workload(model=lambda: nn.Linear(1, 1), train=stream.skip(40), validation=held_out, step=step)
    events_of(loaded := LoadedWorkload(work, Device(1), 1), SETTINGS)
    assert sorted(seen) == sorted([row["number"] for row in rows if row not in held_out] * 2)
    with pytest.raises(InputError, match="Split the data by its files"):
        events_of(loaded, dataclasses.replace(SETTINGS, shard_stream=True))


def merges_binary_metrics(collective, device):
    from torchmetrics.classification import BinaryAUROC, BinaryF1Score
    from torchmetrics.wrappers import LambdaInputTransformer

    class Given(nn.Linear):
        def forward(self, inputs):
            return inputs[:, 0] + 0 * self.bias

    logits, labels = torch.linspace(-1, 1, 40), (torch.arange(40) * 7 % 5 > 1).long()
    metrics = {
        "auc": BinaryAUROC(),
        "f1": BinaryF1Score(),
        "wrapped": LambdaInputTransformer(BinaryAUROC(), torch.sigmoid, torch.Tensor.long),
    }
    data = torch.utils.data.TensorDataset(logits[:, None], labels.float())
    work = contract.workload(lambda: Given(1, 1), data, lambda outputs, labels: outputs.square(), metrics=metrics)
    scores = contract.last(contract.run(collective, device, work, SETTINGS)[1], Evaluated).metrics
    assert [scores["test_auc"], scores["test_wrapped"]] == pytest.approx([roc_auc_score(labels, logits)] * 2)
    assert scores["test_f1"] == pytest.approx(f1_score(labels, logits > 0))

    data = torch.utils.data.TensorDataset(logits[:, None], labels)
    work = contract.workload(lambda: nn.Linear(1, 2), data, metrics={"auc": BinaryAUROC()})
    trainer, events = contract.run(collective, device, work, SETTINGS)
    expected = roc_auc_score(labels, trainer.model.cpu()(logits[:, None]).detach().softmax(1)[:, 1])
    assert contract.last(events, Evaluated).metrics["test_auc"] == pytest.approx(expected)


def test_wrapped_metrics_and_small_logits(pool):
    assert not (failures := on_replicas(pool, 2, "gloo", merges_binary_metrics)), failures[0]


def test_a_question_answering_head_is_a_mean_over_samples():
    from transformers import BertConfig, BertForQuestionAnswering

    from tests.support.models import heads

    config = BertConfig(**heads.BERT | {"num_labels": 2}, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    rows = [
        row | {"start_positions": len(row["input_ids"]) - 1, "end_positions": 0} for row in heads.rows("causal", 14, 0)
    ]
    work = heads.workload("sequence", model=lambda: BertForQuestionAnswering(config), train=rows, validation=rows)
    trainer, events = contract.run(SingleProcess(), Device(1), work, Settings(batch_size=2, micro_batch=1, steps=1))
    losses = [trainer.model(**collated(work, rows, [index])).loss.item() for index in range(14)]
    assert contract.last(events, Evaluated).metrics["validation_loss"] == pytest.approx(sum(losses) / 14)
