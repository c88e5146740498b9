"""Models that are called with keywords and return their loss, steps, and metrics that are functions."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import StackDataset

from raydp.collectives.protocol import SingleProcess, gather
from raydp.core.errors import InputError
from raydp.core.events import Evaluated, StepTimings, TrialFinished
from raydp.core.settings import Settings
from raydp.training import user_metrics
from raydp.training.batches import sample_order
from raydp.training.devices import Device
from raydp.workloads.workload import Workload
from tests.training import contract
from tests.training.groups import on_replicas

SETTINGS = Settings(lr=0.5, batch_size=7, steps=6)


class Tagger(nn.Module):
    def __init__(self, causal=False):
        super().__init__()
        self.embed, self.causal = nn.Embedding(5, 5), causal

    def forward(self, ids, labels):
        logits = self.embed(ids)
        used, targets = (logits[:, :-1], labels[:, 1:]) if self.causal else (logits, labels)
        return {"loss": F.cross_entropy(used.flatten(0, 1), targets.flatten()), "logits": logits}


def sentences():
    """Some have no label that counts, and some have one only at the first position."""
    draws, rows = torch.Generator().manual_seed(0), []
    for index in range(21):
        ids = torch.randint(5, (2 + index % 6,), generator=draws)
        kept = torch.arange(len(ids)) < (0, 1, 9, 9)[index % 4]
        rows.append({"ids": ids, "labels": ids.roll(1).where(kept, -100), "text": "unused"})
    return rows


def padded(rows):
    return {
        key: pad_sequence([row[key] for row in rows], True, {"ids": 0, "labels": -100}[key])
        for key in ("ids", "labels")
    }


def tagging(causal=False, **members):
    return Workload(model=lambda: Tagger(causal), train=sentences(), validation=sentences(), collate=padded, **members)


def plain(work, settings, loss_of):
    """Returns the losses of one process, and its model."""
    torch.manual_seed(settings.seed)
    model, losses = work.model(), []
    optimizer = torch.optim.SGD(model.parameters(), settings.lr)
    orders = (sample_order(len(work.train), settings.seed, epoch).split(settings.batch_size) for epoch in range(9))
    for rows in [rows for order in orders for rows in order][: settings.steps]:
        optimizer.zero_grad()
        losses.append(loss_of(model, [work.train[row] for row in rows.tolist()]))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses), model


def token_f1(logits, labels):
    return f1_score(labels[labels != -100], logits.argmax(-1)[labels != -100], average="macro")


def takes_one_devices_step(collective, device, causal, micro_batch):
    work = tagging(causal, metrics={"F1": token_f1})
    _, events = contract.run(collective, device, work, dataclasses.replace(SETTINGS, micro_batch=micro_batch))
    losses, model = plain(work, SETTINGS, lambda model, rows: model(**padded(rows))["loss"])
    contract.assert_close(contract.losses_of(events), losses, 1e-5, "losses")
    whole, scores = model(**(batch := padded(sentences()))), contract.last(events, Evaluated).metrics
    logits, labels = whole["logits"].detach(), batch["labels"]
    logits, labels = (logits[:, :-1], labels[:, 1:]) if causal else (logits, labels)
    assert scores["validation_f1"] == pytest.approx(token_f1(logits, labels))
    assert scores["validation_perplexity"] == pytest.approx(whole["loss"].exp().item(), 1e-5)
    assert [each.tokens for each in events if isinstance(each, StepTimings)] == [(labels != -100).sum()] * 2
    assert not any("depend" in note for note in events[0].notes)


@pytest.mark.parametrize(("size", "causal", "micro_batch"), [(3, False, None), (3, True, None), (2, True, 1)])
def test_a_models_own_mean_is_weighted_by_the_labels_that_count(pool, size, causal, micro_batch):
    assert not (failures := on_replicas(pool, size, "gloo", takes_one_devices_step, causal, micro_batch)), failures[0]


def reconstructing(model, batch):
    return {"loss": F.mse_loss(output := model(batch), batch[:, :3]), "logits": output, "labels": batch[:, :3]}


def rmse(outputs, targets):
    return (outputs - targets).square().mean().sqrt()


def follows_a_step(collective, device):
    data = list(torch.randn(23, 6, generator=torch.Generator().manual_seed(0)))
    work = Workload(model=contract.mlp, train=data, test=data, step=reconstructing, metrics={"rmse": rmse})
    _, events = contract.run(collective, device, work, SETTINGS)
    losses, model = plain(work, SETTINGS, lambda model, rows: reconstructing(model, torch.stack(rows))["loss"])
    contract.assert_close(contract.losses_of(events), losses, 1e-5, "losses")
    expected = reconstructing(model, torch.stack(data))["loss"].sqrt().item()
    assert contract.last(events, Evaluated).metrics["test_rmse"] == pytest.approx(expected, 1e-5)
    assert contract.last(events, StepTimings).tokens is None


def test_a_step_takes_any_batch(pool):
    assert not (failures := on_replicas(pool, 3, "gloo", follows_a_step)), failures[0]


def test_a_contrastive_step_is_known_to_depend_on_its_batch():
    def step(model, batch):
        return F.cross_entropy(model(batch["left"]) @ model(batch["right"]).T, torch.arange(len(batch["left"])))

    data = StackDataset(left=torch.randn(30, 6), right=torch.randn(30, 6))
    _, (started, *_) = contract.run(
        SingleProcess(), Device(1), Workload(model=contract.mlp, train=data, test=data, step=step), SETTINGS
    )
    assert started.loss_depends_on_batch and started.data_feed == "resident"


def gets_each_sample_once(collective, device, samples):
    torch.manual_seed(0)
    calls, held_out = [], contract.classes(samples)
    held_out.tensors[1][:2] = torch.tensor([0, 1])

    def auc(logits, labels):
        calls.append(labels.clone())
        return roc_auc_score(labels.zero_() + (calls[-1] == 1), logits[:, 1])

    metrics = {"auc": auc, "label sum": lambda logits, labels: labels.sum()}
    work = dataclasses.replace(contract.workload(metrics=metrics), test=held_out)
    trainer, events = contract.run(collective, device, work, SETTINGS)
    inputs, labels = held_out.tensors
    scores = contract.last(events, Evaluated).metrics
    assert scores["test_auc"] == pytest.approx(roc_auc_score(labels == 1, trainer.model.cpu()(inputs).detach()[:, 1]))
    assert scores["test_label_sum"] == labels.sum() and all(torch.equal(each, labels) for each in calls)
    assert gather(collective, [len(calls)]).sum() == 2  # before training, and after it


@pytest.mark.parametrize(("size", "samples"), [(1, 23), (3, 23), (4, 2)])
def test_a_function_gets_the_whole_set_in_order(pool, size, samples):
    assert not (failures := on_replicas(pool, size, "gloo", gets_each_sample_once, samples)), failures[0]


def alone(work, **changes):
    return contract.run(SingleProcess(), Device(1), work, dataclasses.replace(SETTINGS, **changes))[1]


def test_a_metric_that_refuses_nan_leaves_the_trial_diverged_and_not_failed():
    work = contract.workload(metrics={"auc": lambda logits, labels: roc_auc_score(labels == 1, logits[:, 1])})
    events = alone(work, lr=math.inf, steps=1)
    assert contract.last(events, TrialFinished).diverged and math.isnan(
        contract.last(events, Evaluated).metrics["test_auc"]
    )


def test_outputs_that_are_too_large_are_refused_before_training(monkeypatch):
    monkeypatch.setattr(user_metrics, "MAX_GATHERED_BYTES", 1000)
    with pytest.raises(InputError, match=r"metrics\['f1'\] is a function.* Use a torchmetrics object") as error:
        alone(tagging(metrics={"f1": token_f1}))
    assert "examine" in [frame.name for frame in error.traceback]


@pytest.mark.parametrize(
    ("changes", "metrics", "higher"),
    [
        ({"metric": "f1"}, ("validation_f1",), True),
        ({"metric": "loss"}, ("validation_loss",), False),
        ({"metric": "validation_perplexity"}, ("validation_perplexity",), False),
        ({"metric": "odd", "higher_is_better": False}, ("validation_odd",), False),
    ],
)
def test_the_job_names_the_metric(changes, metrics, higher):
    target = 0.01 if higher else 99
    started, *_, finished = alone(
        tagging(metrics={"f1": token_f1, "odd": token_f1}), target_accuracy=target, stop_at_target=True, **changes
    )
    assert (started.metrics, started.higher_is_better, finished.step) == (metrics, higher, 3)


@pytest.mark.parametrize(
    ("members", "changes", "message"),
    [
        ({}, {"metric": "perplexty"}, "no metric perplexty. Did you mean perplexity"),
        ({}, {"target_accuracy": 2}, "no accuracy. Set metric to one of loss, perplexity"),
        ({"metrics": {"odd": token_f1}}, {"metric": "odd"}, "Set higher_is_better"),
        ({"metrics": {"f1": lambda logits, labels: {"f1": 1}}}, {}, "returned a dict, and not one number"),
        ({"metrics": {"f1": token_f1}, "step": lambda model, batch: model(**batch)["loss"]}, {}, "write a step that"),
        ({"step": lambda model, batch: {"logits": 1}}, {}, "step returned no loss for a batch with ids, labels"),
        ({"loss": F.cross_entropy}, {}, r"To call model\(\*\*batch\), leave out loss"),
    ],
)
def test_mistakes_are_named(members, changes, message):
    with pytest.raises(InputError, match=message):
        alone(tagging(**members), **changes)


def test_plain_lists_need_no_collate_unless_they_differ_in_length():
    rows = [{"ids": [1, 2, index % 5], "label": [2, 3, 4], "text": "unused"} for index in range(9)]
    started, *_ = alone(Workload(model=Tagger, train=rows, test=rows))
    assert started.notes[0].endswith("left out: text.") and started.data_feed == "resident"
    with pytest.raises(InputError, match=r"ids differ in length. Give a collate function"):
        alone(Workload(model=Tagger, train=sentences(), test=rows))


def test_a_collate_function_gets_the_columns_that_it_needs():
    def collate(rows):
        return padded([row for row in rows if row["text"]])

    assert alone(dataclasses.replace(tagging(), collate=collate))[0].notes == ()


def test_a_step_may_take_the_labels_out_of_its_batch():
    def step(model, batch):
        labels = batch.pop("labels")
        return F.cross_entropy(model.embed(batch["ids"]).flatten(0, 1), labels.flatten())

    assert torch.equal(*(contract.losses_of(alone(work, micro_batch=2)) for work in (tagging(step=step), tagging())))


def test_a_model_of_ones_own_gets_its_other_columns_through_kwargs():
    class Masked(Tagger):
        def forward(self, ids, **more):
            return super().forward(ids * more["mask"], more["labels"])

    rows = [{"ids": [1, 2], "mask": [1, 0], "labels": [2, 3], "text": "unused"}] * 9
    assert alone(Workload(model=Masked, train=rows, test=rows))[0].notes[0].endswith("left out: text.")


def test_noise_in_evaluation_is_the_same_at_any_batch_size():
    data = list(torch.randn(40, 6))
    work = Workload(
        model=contract.mlp,
        train=data,
        test=data,
        step=lambda model, batch: model(batch * torch.rand_like(batch)).square().mean(),
    )
    small, large = (contract.last(alone(work, lr=1e-30, batch_size=size), Evaluated).metrics for size in (10, 32))
    assert small == large


def test_weights_of_16_bits_get_a_note():
    started, *_ = alone(dataclasses.replace(tagging(), model=lambda: Tagger().bfloat16()))
    assert any("16 bits" in note for note in started.notes)


def test_a_regression_heads_outputs_have_the_shape_of_its_labels():
    class Regressor(nn.Linear):
        def forward(self, x, labels):
            return {"loss": F.mse_loss((logits := super().forward(x))[:, 0], labels), "logits": logits}

    data = StackDataset(x=torch.randn(20, 3), labels=torch.randn(20))
    events = alone(Workload(model=lambda: Regressor(3, 1), train=data, test=data, metrics={"rmse": rmse}), lr=0.1)
    scores = contract.last(events, Evaluated).metrics
    assert scores["test_rmse"] ** 2 == pytest.approx(scores["test_loss"], 1e-5)


def test_a_step_loses_the_text_only_if_the_collate_function_cannot_take_it():
    def strict(rows):
        return padded(rows) if "text" not in rows[0] else 1 / 0

    work = tagging(step=lambda model, batch: model(**batch))
    assert alone(work)[0].notes == () and "out: text" in alone(dataclasses.replace(work, collate=strict))[0].notes[0]


def test_a_loss_without_a_gradient_gets_a_note():
    assert "nothing is learnt" in alone(tagging(step=lambda model, batch: model(**batch)["loss"].item()))[-1].notes[0]


def test_functions_with_the_wrong_arguments_are_all_named():
    with pytest.raises(InputError) as error:
        tagging(optimizer=torch.optim.Adam, scheduler=lambda optimizer: 0, metrics={"f1": lambda prediction: 0})
    assert [line.split()[1] for line in str(error.value).splitlines()] == ["optimizer", "scheduler", "metrics['f1']"]
