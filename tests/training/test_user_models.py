"""raydp trains what the user wrote. Plain PyTorch is the reference."""

import copy
import dataclasses
import functools
import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from raydp.collectives.protocol import SingleProcess
from raydp.core.errors import InputError
from raydp.core.events import Checkpointed, Evaluated
from raydp.core.settings import Settings
from raydp.core.spec import StopRule
from raydp.training.devices import Device
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.loop import train
from raydp.training.trainer import Trainer
from tests.support.models import flawed
from tests.training import contract

SETTINGS = Settings(batch_size=8, lr=0.2, epochs=2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def alone(work, checkpoint=None, stop_rule=None, **changes):
    trainer = Trainer(LoadedWorkload(work, Device(1)), dataclasses.replace(SETTINGS, **changes), SingleProcess())
    return list(train(trainer, checkpoint, stop_rule or StopRule()))


def scores(events):
    found = dict(contract.last(events, Evaluated).metrics)
    assert found.pop("test_perplexity") == math.exp(found["test_loss"])
    return found


def loaded(content):
    return torch.load(io.BytesIO(content), weights_only=True)


def trained_plainly(work):
    return list(contract.plain_steps(work, SETTINGS))[-1][1]


def with_the_loss(loss):
    return lambda model, lr: torch.optim.SGD(
        [{"params": model.parameters()}, {"params": loss.parameters(), "lr": 1}], lr
    )


@pytest.mark.parametrize("optimizer", [None, "of the model", "of both", "adagrad"])
def test_the_parameters_of_a_loss_are_trained_saved_and_resumed(optimizer):
    loss, data = contract.Proxies(), contract.classes()
    makers = {
        "of the model": lambda model, lr: torch.optim.SGD(model.parameters(), lr),
        "of both": with_the_loss(loss),
        "adagrad": lambda model, lr: torch.optim.Adagrad(model.parameters(), lr),
    }
    work = contract.workload(data=data, loss=loss, optimizer=makers.get(optimizer))
    work = dataclasses.replace(work, score=lambda outputs, labels: (loss.logits(outputs).argmax(1) == labels).float())
    before, events = copy.deepcopy(loss), alone(work)
    assert torch.equal(loss.proxies, before.proxies), "the next trial would start from this one's"

    torch.manual_seed(0)
    model, plain = contract.mlp(), copy.deepcopy(before)
    kind = torch.optim.Adagrad if optimizer == "adagrad" else torch.optim.SGD
    both = kind([*model.parameters(), *plain.parameters()], 0.2)
    steps = with_the_loss(plain)(model, 0.2) if optimizer == "of both" else both
    for inputs, labels in contract.plain_batches(work, SETTINGS):
        steps.zero_grad()
        plain(model(inputs), labels).backward()
        steps.step()
    inputs, labels = data.tensors
    torch.testing.assert_close(loaded(events[-1].files["loss_weights.pt"]), plain.state_dict())
    torch.testing.assert_close(loaded(events[-1].weights), model.state_dict())
    right = plain.logits(model(inputs)).argmax(1) == labels
    expected = {"test_loss": plain(model(inputs), labels).item(), "test_score": right.float().mean().item()}
    assert scores(events) == pytest.approx(expected, abs=1e-5)
    assert scores(alone(work, contract.last(events, Checkpointed).state)) == scores(events)


@pytest.mark.parametrize("optimizer", [None, lambda model, lr: torch.optim.SGD(model.parameters(), lr)])
def test_a_network_in_the_loss_that_is_in_eval_mode_is_not_trained(optimizer):
    class Perceptual(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = nn.Linear(3, 4).eval()

        def forward(self, outputs, targets):
            return F.mse_loss(self.features(outputs), self.features(targets))

    loss, data = Perceptual(), TensorDataset(torch.randn(24, 6), torch.randn(24, 3))
    events = alone(contract.workload(data=data, loss=loss, optimizer=optimizer))
    plain = trained_plainly(contract.workload(data=data, loss=loss.requires_grad_(False)))
    torch.testing.assert_close(loaded(events[-1].weights), plain.state_dict())
    assert not events[0].notes and not events[-1].files


def test_a_score_may_use_the_module_that_is_the_loss():
    class Negated(nn.Sequential):
        def forward(self, outputs, labels):
            return -self[0](outputs, labels)

    loss = nn.CrossEntropyLoss()
    found = scores(alone(contract.workload(loss=loss, score=Negated(loss))))
    assert found["test_score"] == pytest.approx(-found["test_loss"])


def test_a_mean_over_many_pixels_does_not_overflow_fp16():
    images = torch.randn(16, 2, 64, 64)
    work = contract.workload(lambda: nn.Conv2d(2, 2, 1), TensorDataset(images, images.argmax(1)))
    assert scores(alone(work, precision="fp16")) == pytest.approx(scores(alone(work)), abs=1e-2)


def test_an_embedding_has_no_accuracy_but_logits_under_a_learnt_temperature_do():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()))

        def forward(self, outputs, labels):
            return F.cross_entropy(outputs / self.temperature, labels)

    def of_pairs(outputs, labels):
        return (torch.cdist(outputs, outputs) - (labels[:, None] != labels).float()).square().mean()

    for loss in (contract.Proxies(), of_pairs):
        assert scores(alone(contract.workload(loss=loss))).keys() == {"test_loss"}
    assert "test_accuracy" in scores(alone(contract.workload(loss=Tempered())))


def test_parameters_that_raydp_cannot_reach_are_named():
    hidden = contract.Proxies()
    work = contract.workload(loss=lambda outputs, labels: hidden(outputs, labels))
    assert "they are not trained" in alone(work)[0].notes[0]
    with pytest.raises(InputError, match="Put them in the model, or in a loss module"):
        alone(dataclasses.replace(work, optimizer=with_the_loss(hidden)))


@pytest.mark.parametrize(
    ("label", "dtype", "loss"),
    [
        (255, torch.uint8, nn.CrossEntropyLoss(ignore_index=255)),
        (0, torch.int64, functools.partial(F.cross_entropy, ignore_index=0)),
        (1, torch.int64, lambda out, y: (F.nll_loss(out, y, ignore_index=1, reduction="sum"), (y != 1).sum())),
        (3, torch.int64, lambda out, y: (F.cross_entropy(out[y < 3], y[y < 3], reduction="sum"), (y < 3).sum())),
        (-100, torch.int64, F.cross_entropy),
    ],
)
def test_an_ignored_label_counts_neither_way(label, dtype, loss):
    inputs, labels = contract.classes().tensors
    labels[::3] = label
    events = alone(contract.workload(data=TensorDataset(inputs, labels.to(dtype)), loss=loss))
    (model := contract.mlp()).load_state_dict(loaded(events[-1].weights))
    counted = labels != label
    assert scores(events)["test_accuracy"] == (model(inputs).argmax(1) == labels)[counted].double().mean().item()
    assert events[-1].chance == labels[counted].bincount().max().item() / counted.sum().item()


def test_chance_without_an_accuracy_is_the_score_of_the_untrained_model():
    data = TensorDataset(torch.randn(20, 6), torch.randn(20, 3))
    events = alone(contract.workload(data=data, loss=F.mse_loss))
    torch.manual_seed(0)
    assert events[-1].chance == pytest.approx(F.mse_loss(contract.mlp()(data.tensors[0]), data.tensors[1]).item())
    assert len([event for event in events if isinstance(event, Evaluated)]) == 2


class SetsItself(nn.Linear):
    """Takes its bias from the first batch that it sees, in either mode."""

    ready = False

    def forward(self, inputs):
        if not self.ready:
            self.bias.data, self.ready = inputs.mean(0)[:3], True
        return super().forward(inputs)


def test_finding_chance_leaves_no_trace_in_the_model():
    data = TensorDataset(torch.randn(24, 6), torch.randn(24, 3))
    work = contract.workload(lambda: SetsItself(6, 3), data, F.mse_loss)
    torch.testing.assert_close(loaded(alone(work)[-1].weights), trained_plainly(work).state_dict())


class FreezesItself(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


def layers():
    return [nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)]


def with_a_frozen_norm():
    (model := nn.Sequential(*layers()))[1].eval()
    return model


@pytest.mark.parametrize(
    ("model", "batches_tracked"),
    [
        (with_a_frozen_norm, 0),
        (lambda: nn.Sequential(nn.Sequential(*layers()[:2]).eval(), nn.LazyLinear(3)), 0),
        (lambda: FreezesItself(*layers()), 0),
        (lambda: nn.Sequential(*layers()).eval(), 12),  # as from_pretrained returns a model
    ],
)
def test_a_submodule_in_eval_mode_stays_so_after_each_evaluation(model, batches_tracked):
    started, *_, finished = alone(contract.workload(model))
    assert [int(value) for name, value in loaded(finished.weights).items() if "num_batches" in name] == [
        batches_tracked
    ]
    assert started.batch_norm == bool(batches_tracked) != any("stay so" in note for note in started.notes)


class Slope(nn.Module):
    """Its output is the derivative of a network by the input."""

    def __init__(self):
        super().__init__()
        self.net = contract.mlp()

    def forward(self, inputs):
        return torch.autograd.grad(self.net(inputs.requires_grad_()).sum(), inputs, create_graph=True)[0]


class WithItsInput(Slope):
    def forward(self, inputs):
        return self.net(inputs.requires_grad_()), inputs


def residual(outputs, targets):
    values, inputs = outputs
    return F.mse_loss(torch.autograd.grad(values.sum(), inputs, create_graph=True)[0], targets)


@pytest.mark.parametrize(("model", "loss"), [(Slope, F.mse_loss), (WithItsInput, residual)])
def test_a_model_or_a_loss_that_takes_gradients_is_evaluated(model, loss):
    inputs, targets = torch.randn(40, 6), torch.randn(40, 6)
    work = contract.workload(model, TensorDataset(inputs, targets), loss, score=loss, higher_is_better=False)
    found, expected = scores(alone(work)), loss(trained_plainly(work)(inputs.clone()), targets).item()
    assert found == pytest.approx({"test_loss": expected, "test_score": expected}, abs=1e-5)


def scheduled(make_scheduler):
    def optimizer(model, lr):
        make_scheduler(sgd := torch.optim.SGD(model.parameters(), lr))
        return sgd

    return contract.workload(optimizer=optimizer)


@pytest.mark.parametrize(
    ("scheduler", "rate"),
    [
        (lambda sgd: torch.optim.lr_scheduler.LambdaLR(sgd, lambda step: step / 10), "0"),
        (lambda sgd: torch.optim.lr_scheduler.LinearLR(sgd, 0.01), "0.002"),
        (lambda sgd: torch.optim.lr_scheduler.OneCycleLR(sgd, 0.2, 9), "0.008"),
    ],
)
def test_a_scheduler_that_has_changed_the_rate_is_refused(scheduler, rate):
    with pytest.raises(InputError, match=rf"never steps, so the learning rate would stay at {rate} and not 0.2\."):
        alone(scheduled(scheduler))


def test_an_own_optimizer_that_does_not_do_what_the_job_says_gets_a_note():
    assert "never stepped" in alone(scheduled(lambda sgd: torch.optim.lr_scheduler.StepLR(sgd, 1)))[0].notes[0]
    fixed = contract.workload(optimizer=lambda model, lr: torch.optim.Adam(model.parameters()))
    assert "ignores the lr that it is given, and uses 0.001" in alone(fixed)[0].notes[0]
    assert not alone(contract.workload(optimizer=lambda model, lr: torch.optim.SGD(model.parameters(), lr / 2)))[
        0
    ].notes
    with pytest.raises(InputError, match="returned tuple, not an optimizer alone"):
        alone(contract.workload(optimizer=lambda model, lr: (torch.optim.Adam(model.parameters()), None)))


def test_an_own_optimizer_is_described():
    def adamw(model, lr):
        groups = [{"params": model[0].parameters(), "weight_decay": 0}, {"params": model[4].parameters()}]
        return torch.optim.AdamW(groups, lr, weight_decay=0.05)

    described = alone(contract.workload(optimizer=adamw))[0].own_settings
    assert described == {"optimizer": "adamw", "momentum": 0.0, "nesterov": False, "weight_decay": [0.0, 0.05]}
    assert alone(contract.workload())[0].own_settings == {}


@pytest.mark.parametrize(
    ("flaw", "note"),
    [
        ("class_weights", "not a mean over samples"),
        ("token_mean untrained", "not a mean over samples"),
        ("contrastive", "looks at a batch as a whole"),
        ("dice", "looks at a batch as a whole"),
        ("with_its_weight mixed_samples", "depends on the rest of its batch"),
    ],
)
def test_a_loss_that_depends_on_the_batch_gets_a_note_on_one_device_too(flaw, note):
    (found,) = alone(flawed.build(flaw), batch_size=16)[0].notes
    assert note in found


@pytest.mark.parametrize(
    ("flaw", "batch", "depends"),
    [("loss", 16, True), ("token_mean", 16, False), ("hardest_50", 48, False), ("hardest_50", 100, True)],
)
def test_whether_the_scale_of_a_loss_depends_on_the_batch(flaw, batch, depends):
    assert alone(flawed.build(flaw), batch_size=batch)[0].loss_depends_on_batch == depends


class InHalfPrecision(nn.Sequential):
    def forward(self, inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(inputs).float()


def test_rounding_in_a_models_own_autocast_is_no_dependence_on_the_batch():
    data = TensorDataset(torch.randn(32, 6), torch.randn(32, 3))
    started = alone(contract.workload(lambda: InHalfPrecision(*contract.mlp()), data, F.mse_loss), batch_size=32)[0]
    assert not started.notes and not started.loss_depends_on_batch


class UsesNumPyToPredict(nn.Linear):
    def forward(self, inputs):
        outputs = super().forward(inputs)
        return outputs if self.training else torch.from_numpy(outputs.numpy())


def hardest_eight(outputs, labels):
    return F.cross_entropy(outputs, labels, reduction="none").topk(8).values.mean()


@pytest.mark.parametrize("members", [{"model": lambda: UsesNumPyToPredict(6, 3)}, {"loss": hardest_eight}])
def test_a_model_need_not_survive_a_pass_that_no_trial_makes(members):
    work = contract.workload(data=contract.classes(48), **members)
    torch.testing.assert_close(loaded(alone(work)[-1].weights), trained_plainly(work).state_dict())


def other_labels(labels):
    others = labels.clone()
    while (same := others == labels).any():
        others[same] = torch.randint(3, (int(same.sum()),))
    return others


class WithNegatives(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs, other_labels(label[None])[0]


@pytest.mark.timeout(120)
def test_code_that_draws_until_it_likes_the_result_ends():
    in_loss = contract.workload(loss=lambda outputs, labels: F.cross_entropy(outputs, other_labels(labels)))
    (note,) = alone(in_loss)[0].notes
    assert "could not be checked" in note
    in_data = contract.workload(data=WithNegatives(*contract.classes().tensors), loss=lambda *pair: F.nll_loss(*pair))
    assert not next(train(Trainer(LoadedWorkload(in_data, Device(1), workers=0), SETTINGS, SingleProcess()))).notes


def test_a_check_of_the_loss_that_cannot_run_says_so():
    def of_even_batches(outputs, labels):
        return F.cross_entropy(outputs.view(2, -1, 3).flatten(0, 1), labels)

    (note,) = alone(contract.workload(data=contract.classes(48), loss=of_even_batches), batch_size=4)[0].notes
    assert "could not be checked: RuntimeError" in note


def test_a_score_is_checked_when_the_outputs_have_no_rows_and_again_when_it_is_trained():
    work = dataclasses.replace(flawed.build("contrastive"), loss=lambda outputs, y: F.cross_entropy(outputs[0], y))
    with pytest.raises(InputError, match="score of a batch is not the mean"):
        alone(dataclasses.replace(work, score=lambda outputs, _: outputs[0].square().mean().sqrt()))
    zero_at_first = dataclasses.replace(flawed.build("untrained"), score=lambda outputs, _: outputs.abs().max())
    assert "score depends on how batches are cut" in alone(zero_at_first)[-1].notes[0]


def rising_and_falling():
    """Its score is 1 after the second of four evaluations, and 0 after the others."""

    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(6, 3)
            self.register_buffer("steps", torch.zeros(()))

        def forward(self, inputs):
            self.steps += self.training
            return super().forward(inputs), self.steps.expand(len(inputs))

    def loss(outputs, labels):
        return F.cross_entropy(outputs[0], labels)

    return contract.workload(Counting, loss=loss, score=lambda outputs, _: (outputs[1] == 12).float())


def test_the_weights_that_reached_a_lost_target_are_kept_across_a_restart():
    work = rising_and_falling()
    events = alone(work, epochs=4, target_accuracy=0.9)
    at_target = alone(work, epochs=4, target_accuracy=0.9, stop_at_target=True)[-1]
    assert (at_target.step, at_target.files, at_target.target_weights_step) == (12, {}, None)
    resumed = alone(work, contract.last(events, Checkpointed).state, epochs=4, target_accuracy=0.9)
    for finished in (events[-1], resumed[-1]):
        assert finished.target_weights_step == 12 and loaded(finished.weights)["steps"] == 24
        torch.testing.assert_close(loaded(finished.files["weights_at_target.pt"]), loaded(at_target.weights))


@pytest.mark.parametrize(
    ("rule", "target"), [(StopRule(thresholds=((3, 2.0),)), 0.9), (StopRule(thresholds=((3, 0.5),)), None)]
)
def test_a_restart_remembers_what_spares_a_trial_from_pruning(rule, target):
    work = rising_and_falling()
    events = alone(work, None, rule, epochs=4, target_accuracy=target)
    state = next(event.state for event in events if isinstance(event, Checkpointed) and event.step == 12)
    resumed = alone(work, state, rule, epochs=4, target_accuracy=target)
    assert [(each[-1].step, each[-1].pruned) for each in (events, resumed)] == [(24, False)] * 2
