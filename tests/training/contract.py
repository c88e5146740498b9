"""The equivalence contract: what every collective and device must do, against plain single-process PyTorch.

Each `check_*` runs on all ranks of a group. It needs torch alone, so it also runs on a bare GPU machine.
"""

import copy
import dataclasses
import io
import random
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.data import StackDataset, TensorDataset, default_collate

from raydp.collectives.protocol import SingleProcess, gather
from raydp.core.errors import InputError
from raydp.core.events import Checkpointed, Evaluated, Progress, TrialFinished
from raydp.core.settings import Settings
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.loop import train
from raydp.training.trainer import Trainer
from raydp.workloads.images import crop_and_flip
from raydp.workloads.workload import Workload

STEPS = 10
TOLERANCE = {"fp32": 1e-5, "fp64": 1e-10}
HALF_TOLERANCE = {"bf16": 5e-2, "fp16": 1e-2}
NESTEROV = Settings(lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01, epochs=STEPS, max_steps=STEPS)


def mlp():
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 3))


def classes(samples=47):
    return TensorDataset(torch.randn(samples, 6), torch.randint(3, (samples,)))


def workload(model=mlp, data=None, loss=F.cross_entropy, **members):
    data = classes() if data is None else data
    return Workload(model=model, train=data, test=data, loss=loss, **members)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 3), nn.Linear(2, 3)

    def forward(self, inputs):
        first, second = inputs["pair"]
        hidden = self.left(torch.cat([first, inputs["empty"]], 1)) * self.right(second).tanh()
        return {"logits": hidden, "rest": (hidden.sum(1), inputs["empty"])}


def nested():
    inputs = StackDataset(pair=TensorDataset(torch.randn(47, 4), torch.randn(47, 2)), empty=torch.zeros(47, 0))
    targets = StackDataset(label=torch.randint(3, (47,)), value=torch.randn(47))

    def loss(outputs, targets):
        return F.cross_entropy(outputs["logits"], targets["label"]) + F.mse_loss(outputs["rest"][0], targets["value"])

    return workload(Nested, StackDataset(inputs, targets), loss)


class Tied(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.embed, self.out = nn.Embedding(11, 5, sparse=sparse), nn.Linear(5, 11)
        if not sparse:
            self.out.weight = self.embed.weight

    def forward(self, tokens):
        return self.out(self.embed(tokens).tanh()).transpose(1, 2)


def tokens(sparse=False):
    targets = torch.randint(11, (47, 7))
    targets[torch.rand(47, 7) < torch.rand(47, 1)] = -100
    targets[::5] = -100  # some replicas get a share with no token to count

    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets, reduction="sum"), (targets != -100).sum()

    return workload(lambda: Tied(sparse), TensorDataset(torch.randint(11, (47, 7)), targets), loss)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.single, self.wide = nn.Linear(6, 8), nn.Linear(8, 3).double()

    def forward(self, inputs):
        return self.wide(self.single(inputs).tanh().double())


class Sometimes(nn.Module):
    """Layers that are frozen, never used, and used by few samples."""

    def __init__(self):
        super().__init__()
        self.frozen, self.rare, self.always = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 3), nn.Linear(6, 3)
        self.never = nn.Linear(6, 3)

    def forward(self, inputs):
        hidden = self.frozen(inputs)
        outputs, chosen = self.always(hidden), inputs[:, :1] > 50
        return outputs + chosen * self.rare(hidden.tanh()) if chosen.any() else outputs


def sometimes():
    data = classes()
    data.tensors[0][[3, 20], 0] = 51
    return workload(Sometimes, data, lambda outputs, targets: F.cross_entropy(outputs.tanh(), targets))


class Strided(nn.Module):
    def __init__(self):
        super().__init__()
        self.transposed = nn.Parameter(torch.randn(3, 8).T / 3)
        self.gapped = nn.Parameter(torch.randn(6)[::2])
        self.conv = nn.Conv2d(2, 2, 2)

    def forward(self, images):
        return self.conv(images).tanh().flatten(1) @ self.transposed + self.gapped


def strided():
    return workload(
        Strided, TensorDataset(torch.randn(3, 3, 2, 47).permute(3, 2, 1, 0), torch.randint(3, (47, 2))[:, 0])
    )


class Viewing(Strided):
    def forward(self, images):
        return self.conv(images).tanh().view(len(images), -1) @ self.transposed


def ragged():
    """Sequences of several lengths, padded by the user's own collate function."""
    data = [(torch.randn(1 + index % 4, 6), torch.randn(1)) for index in range(47)]

    def collate(samples):
        padded = nn.utils.rnn.pad_sequence([inputs for inputs, _ in samples], batch_first=True)
        return padded, torch.stack([target for _, target in samples])

    return workload(
        lambda: nn.Sequential(nn.Linear(6, 5, bias=False), nn.Tanh(), nn.Linear(5, 1, bias=False)),
        data,
        lambda outputs, targets: (outputs.sum(1) - targets).square().mean(1),
        collate=collate,
    )


def class_weights():
    def loss(outputs, targets):
        weights = torch.tensor([0.2, 1.0, 5.0]).to(outputs)
        return F.cross_entropy(outputs, targets, weights, reduction="sum"), weights[targets].sum()

    return workload(loss=loss)


def pytorchs_own(loss):
    """Sequences of classes, of which some are 255."""
    targets = torch.randint(11, (47, 7))
    targets[torch.rand(47, 7) < 0.8 * torch.rand(47, 1)] = 255
    targets[::5] = 255
    return workload(Tied, TensorDataset(torch.randint(11, (47, 7)), targets), loss(torch.rand(11)))


class Proxies(nn.Module):
    """A loss with a vector to learn for each class."""

    def __init__(self):
        super().__init__()
        self.proxies = nn.Parameter(torch.randn(3, 3))

    def logits(self, outputs):
        return outputs @ self.proxies.T

    def forward(self, outputs, labels):
        return F.cross_entropy(self.logits(outputs), labels)


def spectral():
    first, last = nn.Linear(6, 8), nn.Linear(8, 3)
    return nn.Sequential(nn.utils.spectral_norm(first), nn.Tanh(), nn.utils.parametrizations.spectral_norm(last))


def own_optimizer():
    def optimizer(model, lr):
        return torch.optim.SGD(
            [{"params": model[0].parameters(), "lr": lr / 10}, {"params": model[4].parameters()}], lr, 0.5
        )

    return workload(optimizer=optimizer)


@dataclasses.dataclass(frozen=True)
class Case:
    build: Callable[[], Workload] = workload
    batch: Callable[[int], int] = lambda devices: 9
    settings: dict = dataclasses.field(default_factory=dict)
    precisions: tuple = ("fp32", "fp64")


CASES = {
    "batch of 2N": Case(batch=lambda devices: 2 * devices),
    "batch of 9": Case(),
    "batch of 15": Case(batch=lambda devices: 15),
    "batch of 2N-1": Case(batch=lambda devices: 2 * devices - 1),
    "batch of N-1": Case(batch=lambda devices: max(1, devices - 1)),
    "batch of 128": Case(lambda: workload(data=classes(300)), lambda devices: 128),
    "last batch of 1": Case(lambda: workload(data=classes(65)), lambda devices: 64),
    "nested": Case(nested),
    "tied embeddings and a token mean": Case(tokens),
    "sparse embeddings": Case(lambda: tokens(sparse=True)),
    "token mean in micro-batches": Case(tokens, lambda devices: 15, {"micro_batch": 2}),
    "class weights": Case(class_weights),
    "CrossEntropyLoss with weight and ignore_index": Case(
        lambda: pytorchs_own(lambda weight: nn.CrossEntropyLoss(weight, ignore_index=255, label_smoothing=0.1)),
        lambda devices: 12,
    ),
    "CrossEntropyLoss with an ignore_index that no label has": Case(
        lambda: workload(Tied, TensorDataset(*torch.randint(11, (2, 47, 7))), nn.CrossEntropyLoss())
    ),
    "a loss with parameters": Case(lambda: workload(loss=Proxies()), settings={"grad_clip": 0.5}),
    "spectral norm in micro-batches": Case(lambda: workload(spectral), settings={"micro_batch": 2}),
    "mixed dtypes": Case(lambda: workload(Mixed), precisions=("fp32",)),
    "clipping": Case(settings={"grad_clip": 0.05}),
    "accumulation": Case(batch=lambda devices: 15, settings={"micro_batch": 2}),
    "unused parameters": Case(sometimes),
    "unused parameters in micro-batches": Case(sometimes, settings={"micro_batch": 2}),
    "not contiguous": Case(strided),
    "view of a convolution": Case(lambda: dataclasses.replace(strided(), model=Viewing)),
    "lazy, collated, per-sample loss": Case(ragged),
    "adamw": Case(sometimes, settings={"optimizer": "adamw", "momentum": 0.0, "nesterov": False}, precisions=("fp64",)),
    "own optimizer": Case(own_optimizer, settings={"momentum": 0.0, "nesterov": False, "weight_decay": 0.0}),
}


def plain_batches(work, settings):
    for epoch in range(settings.epochs):
        order = np.random.RandomState([settings.seed, epoch]).permutation(len(work.train)).tolist()
        for start in range(0, len(order), settings.batch_size):
            batch = (work.collate or default_collate)(
                [work.train[index] for index in order[start : start + settings.batch_size]]
            )
            if settings.precision == "fp64":
                batch = tree_map(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, batch)
            yield batch


def plain_steps(work, settings):
    """The reference: one process, whole batches, nothing of raydp's. Yields the loss and the model after each step."""
    torch.manual_seed(settings.seed)
    model, criterion = work.model(), copy.deepcopy(work.loss)
    both = nn.ModuleList([model, criterion] if isinstance(criterion, nn.Module) else [model])
    if settings.precision == "fp64":
        both.double()
    if work.optimizer:
        optimizer = work.optimizer(model, settings.lr)
    elif settings.optimizer == "adamw":
        optimizer = torch.optim.AdamW(both.parameters(), settings.lr, weight_decay=settings.weight_decay)
    else:
        optimizer = torch.optim.SGD(
            both.parameters(),
            settings.lr,
            settings.momentum,
            nesterov=settings.nesterov,
            weight_decay=settings.weight_decay,
        )
    for inputs, targets in plain_batches(work, settings):
        both.zero_grad()
        loss = criterion(model(work.transform(inputs) if work.transform else inputs), targets)
        loss = loss[0] / (loss[1] or 1) if isinstance(loss, tuple) else loss.mean()
        loss.backward()
        for parameter in both.parameters():
            parameter.grad = None if parameter.grad is None else parameter.grad.to_dense()
        if settings.grad_clip:
            nn.utils.clip_grad_norm_(both.parameters(), settings.grad_clip)
        optimizer.step()
        yield loss.detach(), model


def assert_close(found, expected, tolerance, what):
    assert (found is None) == (expected is None), f"{what}: only one is None"
    if expected is not None:
        found, expected = found.detach().cpu(), expected.detach().cpu()
        torch.testing.assert_close(
            found.to(expected.dtype), expected, atol=tolerance, rtol=tolerance, msg=lambda text: f"{what}: {text}"
        )


def assert_identical_on_ranks(collective, model):
    values = torch.cat([tensor.detach().cpu().double().flatten() for tensor in model.state_dict().values()])
    rows = gather(collective, [*values[:: max(1, len(values) // 5000)].tolist(), values.sum()])
    assert (rows == rows[0]).all(), "the replicas differ"


def follow_plain(collective, device, work, settings, tolerance, **options):
    """Compares only when all steps are done, so that a rank that fails leaves no peer waiting."""
    trainer = Trainer(LoadedWorkload(work, device), settings, collective, **options)

    def snapshot(loss, model):
        named = list(model.named_parameters())
        gradients = {
            f"gradient of {name}": None if each.grad is None else each.grad.cpu().clone() for name, each in named
        }
        return {"loss": loss} | gradients | {name: each.detach().cpu().clone() for name, each in named}

    found = []
    for local, data in trainer.feed.local_batches(range(settings.max_steps)):
        total, weight, _ = torch.tensor([*map(float, trainer.step(local, data))], dtype=torch.float64)
        found.append(snapshot(total / (weight or 1), trainer.model))
    trainer.close()
    assert_identical_on_ranks(collective, trainer.modules)
    for step, (ours, plain) in enumerate(zip(found, plain_steps(work, settings), strict=False)):
        for name, expected in snapshot(*plain).items():
            assert_close(ours[name], expected, tolerance, f"step {step}, {name}")


def check_case(collective, device, name, **options):
    case = CASES[name]
    for precision in case.precisions:
        torch.manual_seed(1)
        batch = case.batch(collective.size)
        settings = dataclasses.replace(NESTEROV, batch_size=batch, precision=precision, **case.settings)
        follow_plain(collective, device, case.build(), settings, TOLERANCE[precision], **options)


def run(collective, device, work, settings, checkpoint=None):
    trainer = Trainer(LoadedWorkload(work, device), settings, collective)
    events = list(train(trainer, checkpoint))
    trainer.close()
    return trainer, events


def losses_of(events):
    return torch.tensor(
        [loss for event in events if isinstance(event, Progress) for loss in event.losses], dtype=torch.float64
    )


def last(events, kind):
    return next(event for event in reversed(events) if isinstance(event, kind))


def check_half_precision(collective, device):
    for precision, tolerance in HALF_TOLERANCE.items():
        torch.manual_seed(1)
        # The last batch leaves replicas with nothing. In fp16 on a GPU it has two samples, as the gradient of one would
        # overflow at the scaler's first scale, and the step be skipped. That happens in plain PyTorch too.
        work = workload(data=classes(47 if (precision, device.target.type) == ("fp16", "cuda") else 46))
        settings = dataclasses.replace(NESTEROV, batch_size=9, precision=precision)
        trainer, events = run(collective, device, work, settings)
        assert_identical_on_ranks(collective, trainer.model)
        expected = torch.stack([loss for (loss, _), _ in zip(plain_steps(work, settings), range(STEPS), strict=False)])
        assert_close(losses_of(events), expected, tolerance, precision)
        assert not torch.allclose(losses_of(events).float(), expected, atol=1e-6, rtol=0), "it ran in fp32"
        assert trainer.scaler.is_enabled() == (precision == "fp16")


def check_a_view_of_a_convolution_in_half_precision(collective, device):
    for precision, tolerance in HALF_TOLERANCE.items():
        torch.manual_seed(1)
        work = dataclasses.replace(strided(), model=Viewing)
        settings = dataclasses.replace(NESTEROV, batch_size=9, precision=precision, max_steps=1)
        expected, _ = next(plain_steps(work, settings))
        assert_close(losses_of(run(collective, device, work, settings)[1])[0], expected, tolerance, precision)


def check_overflow_is_skipped_everywhere(collective, device):
    torch.manual_seed(1)
    work = workload(loss=lambda outputs, targets: 300 * F.cross_entropy(outputs, targets))
    settings = dataclasses.replace(NESTEROV, lr=1e-4, batch_size=9, precision="fp16", max_steps=20)
    trainer, events = run(collective, device, work, settings)
    assert_identical_on_ranks(collective, trainer.model)
    assert trainer.scaler.get_scale() < 2**16 and not last(events, TrialFinished).diverged


def check_resuming_on_another_count(collective, device):
    torch.manual_seed(1)
    work = sometimes()
    settings = dataclasses.replace(NESTEROV, batch_size=9, precision="fp64", checkpoint_seconds=1e-9, eval_steps=4)
    *_, (_, expected) = (
        pair for pair, _ in zip(plain_steps(work, dataclasses.replace(settings, epochs=1)), range(6), strict=False)
    )
    settings = dataclasses.replace(settings, max_steps=6)

    def checkpoint(group):
        return next(
            each.state
            for each in run(group, device, work, settings)[1]
            if isinstance(each, Checkpointed) and each.step == 4
        )

    models = [run(collective, device, work, settings, checkpoint(SingleProcess()))[0].model]
    if from_group := checkpoint(collective):
        models.append(run(SingleProcess(), device, work, settings, from_group)[0].model)
    for model in models:
        for found, wanted in zip(model.parameters(), expected.parameters(), strict=True):
            assert_close(found, wanted, TOLERANCE["fp64"], "resumed")


class Fixed(nn.Linear):
    def forward(self, inputs):
        return inputs + 0 * super().forward(inputs)


def check_each_test_sample_counts_once(collective, device):
    for labels, expected in (([0] * 8 + [1] * 2, 0.8), ([0, 1], 0.5)):
        test = TensorDataset(torch.tensor([[1.0, 0.0]] * len(labels)), torch.tensor(labels))
        work = workload(lambda: Fixed(2, 2), test)
        metrics = last(run(collective, device, work, Settings(batch_size=4))[1], Evaluated).metrics
        assert metrics["test_accuracy"] == expected
        assert abs(metrics["test_loss"] - F.cross_entropy(*test.tensors).item()) < 1e-6


def normalised(**options):
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8, **options), nn.ReLU(), nn.Linear(8, 3))


def check_saved_batch_norm_gives_the_recorded_score(collective, device):
    torch.manual_seed(1)
    work = workload(normalised, classes(65))  # the last batch is one sample
    trainer, events = run(collective, device, work, Settings(batch_size=16, lr=0.1, epochs=2))
    assert_identical_on_ranks(collective, trainer.model)
    assert any("running statistics" in note for note in events[0].notes)
    if collective.rank == 0:
        model = normalised().eval()
        state = torch.load(io.BytesIO(last(events, TrialFinished).weights), weights_only=True)
        model.load_state_dict(state)
        inputs, labels = work.test.tensors
        metrics = last(events, Evaluated).metrics
        assert metrics["test_accuracy"] == (model(inputs).argmax(1) == labels).sum().item() / 65
        assert abs(metrics["test_loss"] - F.cross_entropy(model(inputs), labels).item()) < 1e-5
        assert state["1.num_batches_tracked"].dtype == torch.int64 and state["1.num_batches_tracked"] == 8


def check_lone_sample_without_statistics_is_refused(collective, device):
    torch.manual_seed(1)
    work = workload(lambda: normalised(track_running_stats=False), classes(65))
    try:
        Trainer(LoadedWorkload(work, device), Settings(batch_size=16), collective)
    except InputError as error:
        assert "one sample" in str(error)
    else:
        raise AssertionError("not refused")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4, momentum=None), nn.Dropout(0.3))
        self.head = nn.Linear(4, 3)

    def forward(self, images):
        hidden = self.stem(images)
        return self.head((hidden + self.block(hidden)).relu().mean((2, 3)))


def check_micro_batches_make_batch_norm_and_dropout_exact(collective, device, model=Residual, steps=STEPS):
    torch.manual_seed(1)
    work = workload(model, TensorDataset(torch.rand(31, 1, 10, 10), torch.randint(3, (31,))), augment=crop_and_flip)
    settings = dataclasses.replace(NESTEROV, batch_size=14, micro_batch=3, precision="fp64", max_steps=steps, lr=0.01)
    (ours, events), (alone, expected) = (run(group, device, work, settings) for group in (collective, SingleProcess()))
    assert_identical_on_ranks(collective, ours.model)
    assert_close(losses_of(events), losses_of(expected), TOLERANCE["fp64"], "losses")
    for (name, found), wanted in zip(ours.model.state_dict().items(), alone.model.state_dict().values(), strict=True):
        assert_close(found, wanted, TOLERANCE["fp64"], name)
        assert "num_batches" not in name or (found.dtype == torch.int64 and found == steps)


def check_pooled_statistics_are_the_weighted_mean(collective, device):
    torch.manual_seed(1)
    work = workload(lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)), classes(14))
    trainer, _ = run(collective, device, work, Settings(batch_size=14, micro_batch=3, precision="fp64"))
    assert_close(trainer.model[0].running_mean, 0.1 * work.train.tensors[0].double().mean(0), 1e-10, "running mean")


class Drawing:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()], dtype=torch.float64), 0


def check_random_draws(collective, device):
    def seen(group, workers):
        loaded = LoadedWorkload(workload(lambda: nn.Linear(4, 2), Drawing()), device, workers)
        trainer = Trainer(loaded, Settings(batch_size=10, precision="fp64"), group)
        rows = torch.zeros(2, 20, 4, dtype=torch.float64)
        for local, data in trainer.feed.local_batches(range(4)):
            for inputs in (next(data).inputs for _ in local.micro_batches):
                rows[local.step // 2, inputs[:, 0].long().cpu()] = inputs.cpu()
        trainer.close()
        group.host.allreduce(rows)
        return rows[..., 1:]

    draws = seen(collective, workers=2)
    assert len(draws.float().unique()) == draws.numel(), "draws repeat between samples, epochs or generators"
    assert torch.equal(draws, seen(SingleProcess(), workers=0))


def check_dropout_varies_and_reruns_repeat(collective, device):
    masks = []

    def model():
        dropout = nn.Dropout()
        dropout.register_forward_hook(
            lambda layer, _, output: masks.extend((output == 0).tolist()) if layer.training else None
        )
        return nn.Sequential(nn.Linear(6, 64), dropout, nn.Linear(64, 3))

    torch.manual_seed(1)
    work, settings = workload(model, classes(16)), Settings(batch_size=8, epochs=2)
    first = losses_of(run(collective, device, work, settings)[1])
    keys = torch.zeros(collective.size, 32, dtype=torch.float64)
    keys[collective.rank, : len(masks)] = torch.tensor(
        [hash(tuple(mask)) % 2**50 + 1 for mask in masks], dtype=torch.float64
    )
    collective.host.allreduce(keys)
    again, other = (
        losses_of(run(collective, device, work, dataclasses.replace(settings, seed=seed))[1]) for seed in (0, 1)
    )
    assert len(keys[keys > 0].unique()) == 32
    assert torch.equal(first, again) and not torch.equal(first, other)


def check_a_checkpoint_comes_when_rank_0_finds_it_due(collective, device):
    torch.manual_seed(1)
    settings = Settings(batch_size=1, checkpoint_seconds=1e9 if collective.rank else 1e-9, max_steps=25)
    steps = [each.step for each in run(collective, device, workload(), settings)[1] if isinstance(each, Checkpointed)]
    assert steps == ([20] if device.runs_behind else list(range(1, 25)) if device.is_host else [10, 20])


def check_divergence_stops_all_ranks_together(collective, device):
    torch.manual_seed(1)
    finished = last(run(collective, device, workload(), Settings(batch_size=2, lr=1e30, epochs=9))[1], TrialFinished)
    assert (finished.diverged, finished.step, finished.weights) == (True, 20 if device.runs_behind else 10, b"")


CHECKS = {name: (check_case, name) for name in CASES} | {
    name.removeprefix("check_").replace("_", " "): (function,)
    for name, function in list(globals().items())
    if name.startswith("check_") and function is not check_case
}


def check(collective, device, name):
    function, *arguments = CHECKS[name]
    function(collective, device, *arguments)
