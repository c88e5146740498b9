import collections
import dataclasses
import io
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, random_split

from raydp.collectives.protocol import SingleProcess, self_test
from raydp.core.errors import InputError
from raydp.core.events import Evaluated, Progress
from raydp.core.settings import Settings
from raydp.training.data import open_loader
from raydp.training.devices import Device
from raydp.training.export import export_model
from raydp.training.metrics import is_classification, weighted
from raydp.training.model_inputs import Pairs
from raydp.training.schedules import rate_factors
from tests.training import contract


def alone(work, **settings):
    return contract.run(SingleProcess(), Device(1), work, Settings(batch_size=8, **settings))[1]


@pytest.mark.parametrize(("scaling", "expected"), [("none", 0.1), ("linear", 0.4), ("sqrt", 0.2)])
def test_scaled_rate(scaling, expected):
    settings = Settings(lr=0.1, lr_scaling=scaling, base_batch_size=64, batch_per_device=128, devices=2)
    assert settings.effective_lr == pytest.approx(expected)


def test_schedules():
    def factors(**settings):
        return [rate_factors(Settings(epochs=4, **settings), 256)(step) for step in range(8)]

    assert factors(warmup_epochs=2) == [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]
    assert factors(schedule="step") == pytest.approx([1, 1, 1, 1, 0.1, 0.1, 0.01, 0.01])
    assert factors(schedule="cosine", warmup_epochs=2)[3:] == pytest.approx([1, 1, 0.853553, 0.5, 0.146447], abs=1e-6)
    assert factors(schedule="cosine", max_steps=2) == factors(schedule="cosine")


def test_the_rate_that_is_reported_is_the_optimizers():
    events = alone(
        contract.workload(data=contract.classes(32)), lr=0.1, warmup_epochs=1, lr_scaling="linear", base_batch_size=4
    )
    assert [rate for event in events if isinstance(event, Progress) for rate in event.learning_rates] == pytest.approx(
        [0.05, 0.1, 0.15, 0.2]
    )


def test_which_path_data_takes():
    class Doubling(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index], self.tensors[1][index]

    class Small(Device):
        def holds(self, data_bytes):
            return False

    data = contract.classes()
    part, _ = random_split(data, [20, 27])
    for dataset, device, path in [
        (data, Device(1), "resident"),
        (part, Device(1), "resident"),
        ([data[index] for index in range(20)], Device(1), "resident"),
        (part, Small(1), "streamed"),
        (Doubling(*data.tensors), Device(1), "lazy"),
    ]:
        loader = open_loader(dataset, Pairs(), device, 0)
        ((inputs, _),) = loader.batches(torch.tensor([7, 3, 11]), [range(1, 3)], 0)
        assert loader.kind == path and torch.equal(inputs, torch.stack([dataset[3][0], dataset[11][0]]))


def test_small_shared_memory_falls_back_and_names_the_flag(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "total")(64 * 2**20))
    started, *_, finished = alone(contract.ragged())
    assert "--shm-size" in started.notes[0] and finished.step == 6


def test_regression_has_no_accuracy_and_a_score_replaces_it():
    data = TensorDataset(torch.randn(20, 6), torch.randn(20, 1))
    work = contract.workload(lambda: nn.Linear(6, 1), data, F.mse_loss)
    assert contract.last(alone(work), Evaluated).metrics.keys() == {"test_loss", "test_perplexity"}
    scored = dataclasses.replace(work, score=lambda outputs, targets: targets.abs().mean(), validation=data)
    metrics = contract.last(alone(scored), Evaluated).metrics
    assert metrics.keys() == {
        f"{split}_{name}" for split in ("test", "validation") for name in ("loss", "score", "perplexity")
    }
    assert metrics["test_score"] == pytest.approx(data.tensors[1].abs().mean().item())


def test_accuracy_is_given_only_where_it_is_unambiguous():
    assert is_classification(torch.eye(3), torch.tensor([0, 2, -100]))
    assert not is_classification(torch.zeros(2, 5, 3), torch.zeros(2, 5, dtype=torch.int64))
    assert not is_classification(torch.zeros(2, 1), torch.zeros(2, dtype=torch.int64))


def test_measures_that_do_not_add_up():
    torch.manual_seed(0)
    work = contract.workload(lambda: nn.Linear(6, 1), TensorDataset(torch.randn(20, 6), torch.randn(20, 1)), F.mse_loss)
    assert not alone(work)[0].notes and not alone(contract.tokens())[0].notes
    assert "not a mean" in alone(dataclasses.replace(work, loss=nn.MSELoss(reduction="sum")))[0].notes[0]
    with pytest.raises(InputError, match="MSE in place of RMSE"):
        alone(dataclasses.replace(work, score=lambda outputs, targets: F.mse_loss(outputs, targets).sqrt()))


def test_a_trial_does_not_train_the_workloads_own_tensors():
    vectors = torch.ones(11, 11)
    work = contract.tokens()

    def model():
        net = contract.Tied(sparse=True)
        net.embed = nn.Embedding.from_pretrained(vectors[:, :5], freeze=False)
        return net

    alone(dataclasses.replace(work, model=model))
    assert (vectors == 1).all()


def test_the_exported_model_is_the_trained_one():
    def model():
        net = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)))
        net.register_buffer("shift", torch.randn(3), persistent=False)
        return net

    work, settings = contract.workload(model), Settings(batch_size=8, seed=3)
    trainer, events = contract.run(SingleProcess(), Device(1), work, settings)
    exported = torch.load(io.BytesIO(export_model(trainer.workload, events[-1].weights, ())), weights_only=False)
    assert torch.equal(exported.shift, trainer.model.shift)
    assert torch.allclose(exported(torch.ones(6)), trainer.model(torch.ones(6)))


def test_a_loss_of_another_shape_is_refused():
    with pytest.raises(InputError, match=r"shape \(12,\) for 4 samples"):
        weighted(torch.zeros(12), 4)


def test_a_model_that_would_carry_over_is_refused():
    from raydp.training.loaded_workload import LoadedWorkload

    net = contract.mlp()
    loaded = LoadedWorkload(contract.workload(lambda: net), Device(1)).for_trial(Settings())
    loaded.new_model()
    with pytest.raises(InputError, match="returned before"):
        loaded.new_model()


def test_settings_that_an_own_optimizer_would_ignore_are_refused():
    with pytest.raises(InputError, match="momentum: has no effect"):
        alone(contract.own_optimizer(), momentum=0.9)


def test_lazy_layers():
    assert alone(contract.workload(lambda: nn.LazyLinear(3)))[0].parameters == 21


def test_channels_last_is_used_unless_the_model_breaks_in_it():
    assert alone(contract.strided())[0].channels_last
    assert not alone(dataclasses.replace(contract.strided(), model=contract.Viewing))[0].channels_last
    images = TensorDataset(torch.rand(9, 2, 3, 3), torch.rand(9, 18))
    viewing_loss = lambda outputs, targets: F.mse_loss(outputs.view(len(outputs), -1), targets)  # noqa: E731
    assert not alone(contract.workload(lambda: nn.Conv2d(2, 2, 1), images, viewing_loss))[0].channels_last


def test_a_group_that_does_not_add_is_caught():
    class Deaf(SingleProcess):
        size = 2

    with pytest.raises(RuntimeError, match="does not add up"):
        self_test(Deaf(), torch.device("cpu"))
