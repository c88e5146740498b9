"""An `IterableDataset` gives the same steps on any device count, loses no sample, and resumes where it was."""

import dataclasses
import itertools
import os
import random
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import IterableDataset, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from raydp.collectives.protocol import SingleProcess, gather_objects
from raydp.core.errors import InputError
from raydp.core.events import Checkpointed, Evaluated, ReplicasDiffer, TrialFinished
from raydp.core.settings import Settings
from raydp.training import stream_reader
from raydp.training.devices import Device
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.loader_workers import LoaderError, WorkerWatch
from raydp.training.loop import train
from raydp.training.trainer import Trainer
from tests.support.models import streams
from tests.training import contract
from tests.training.groups import on_replicas

BASE = Settings(lr=0.1, momentum=0.9, batch_size=10, steps=12)


def events_of(loaded, settings, collective=None, checkpoint=None):
    trainer = Trainer(loaded, settings, collective or SingleProcess())
    try:
        return list(train(trainer, checkpoint))
    finally:
        trainer.close()


def plain_losses(work, settings):
    """The reference: one process, which reads the stream again whenever it has ended."""
    torch.manual_seed(settings.seed)
    model = work.model()
    optimizer = torch.optim.SGD(model.parameters(), settings.lr, settings.momentum)
    while True:
        samples = iter(work.train)
        while batch := list(itertools.islice(samples, settings.batch_size)):
            inputs, targets = default_collate(batch)
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(inputs), targets)).backward()
            optimizer.step()
            yield loss.detach()


def follows_plain(collective, device):
    cases = [(streams.Counting(), 1, None), (streams.Counting(41), 0, None), (streams.SplitsAmongWorkers(30), 3, 3)]
    for stream, workers, micro_batch in cases:
        work, settings = streams.workload(stream), dataclasses.replace(BASE, micro_batch=micro_batch)
        found = contract.losses_of(events_of(LoadedWorkload(work, device, workers), settings, collective))
        contract.assert_close(found, torch.stack(list(itertools.islice(plain_losses(work, BASE), 12))), 1e-5, "losses")


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_steps_are_those_of_a_plain_loop(pool, size):
    assert not (failures := on_replicas(pool, size, "gloo", follows_plain)), failures[0]


def draws_as_one_device(collective, device):
    loaded = LoadedWorkload(streams.workload(streams.Noisy()), device, 1)
    together, alone = (contract.losses_of(events_of(loaded, BASE, each)) for each in (collective, SingleProcess()))
    contract.assert_close(together, alone, 1e-5, "losses")


def test_a_stream_that_draws_gives_every_replica_the_same_samples(pool):
    assert not (failures := on_replicas(pool, 3, "gloo", draws_as_one_device)), failures[0]


def sees_each_sample_once_an_epoch(collective, device, sharded, workers):
    seen = []

    def noting(inputs):
        seen.extend(streams.numbers_of(inputs))
        return inputs

    work = dataclasses.replace(streams.workload(streams.InFiles(streams.UNEVEN_FILES)), augment=noting)
    settings = dataclasses.replace(BASE, steps=None, epochs=2, shard_stream=sharded)
    events = events_of(LoadedWorkload(work, device, workers), settings, collective)
    assert sorted(itertools.chain(*gather_objects(collective, seen))) == sorted([*range(95)] * 2)
    assert [each.samples for each in events if isinstance(each, Evaluated)] == [95, 190]
    assert (ReplicasDiffer(("sharded",)) in events) == (sharded and collective.size > 1)


@pytest.mark.parametrize(
    ("size", "sharded", "workers"), [(3, False, 2), (3, True, 0), (3, True, 2), (2, True, 9), (1, True, 3)]
)
def test_no_sample_is_repeated_or_lost_although_the_shards_end_apart(pool, size, sharded, workers):
    assert not (failures := on_replicas(pool, size, "gloo", sees_each_sample_once_an_epoch, sharded, workers)), failures


class WithAnObjectForState(streams.WithState):
    def state_dict(self):
        return {"position": range(self.position["next"])}

    def load_state_dict(self, state):
        self.position = {"next": len(state["position"])}


@dataclasses.dataclass
class Record:
    inputs: torch.Tensor
    label: torch.Tensor


class OfObjects(streams.LosesItsBuffer):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def __iter__(self):
        return (self.kind(inputs=inputs, label=label) for inputs, label in super().__iter__())


@pytest.mark.parametrize("kind", [Record, types.SimpleNamespace])
def test_an_incomplete_state_is_not_trusted_whatever_the_samples_are(kind):
    work = dataclasses.replace(
        streams.workload(OfObjects(kind)),
        test=list(itertools.islice(OfObjects(kind), 9)),
        collate=lambda samples: default_collate([(each.inputs, each.label) for each in samples]),
    )
    loaded, settings = LoadedWorkload(work, Device(1), 0), dataclasses.replace(BASE, checkpoint_seconds=1e-9)
    whole = events_of(loaded, settings)
    rest = events_of(loaded, settings, checkpoint=contract.last(whole, Checkpointed).state)
    assert contract.losses_of(rest).tolist() == contract.losses_of(whole)[-1:].tolist() and not rest[-1].notes


class WithItsOwnGenerator(IterableDataset):
    def __init__(self, seed):
        self.seed, self.generator, self.lock = seed, random.Random(seed), threading.Lock()

    def __iter__(self):
        generator = random.Random() if self.seed is None else self.generator
        return (streams.sample(generator.randrange(10**6)) for _ in itertools.count())


def test_a_trial_leaves_no_trace_in_a_stream_that_the_replica_reads_itself():
    loaded = LoadedWorkload(streams.workload(WithItsOwnGenerator(0)), Device(1), 0)
    assert torch.equal(*(contract.losses_of(events_of(loaded, BASE)) for _ in range(2)))


def test_a_stream_that_cannot_be_resumed_says_so():
    loaded = LoadedWorkload(streams.workload(WithItsOwnGenerator(None)), Device(1), 0)
    settings = dataclasses.replace(BASE, checkpoint_seconds=1e-9)
    checkpoint = contract.last(events_of(loaded, settings), Checkpointed)
    assert "gave other samples" in events_of(loaded, settings, checkpoint=checkpoint.state)[-1].notes[0]


def test_a_bookmark_holds_after_a_gpus_loader_has_pinned_it():
    def first_bookmark(**start):
        request = stream_reader.Request(seed=0, epoch=0, size=4, cut=lambda size: (), collate=list, **start)
        return next(filter(None, stream_reader.StreamReader(streams.WithState(), request, WorkerWatch(0)))).bookmark

    second = first_bookmark(start=pin_memory(first_bookmark()))
    assert second.batches == 2 and not second.strayed


def resumes(collective, device, stream, workers, sharded):
    loaded = LoadedWorkload(streams.workload(stream, dropout=0.2), device, workers)
    steps = 64 if device.runs_behind else 24  # on a GPU, a checkpoint that is due comes up to 20 steps late
    settings = dataclasses.replace(BASE, steps=steps, checkpoint_seconds=1e-9, shard_stream=sharded)
    whole = events_of(loaded, settings, collective)
    checkpoints = gather_objects(collective, [each for each in whole if isinstance(each, Checkpointed)])[0]
    assert len(checkpoints) >= 3 if device.runs_behind else len(checkpoints) == 23
    for checkpoint in checkpoints if device.runs_behind else checkpoints[2::7]:
        rest = events_of(loaded, settings, collective, checkpoint.state)
        assert torch.equal(contract.losses_of(rest), contract.losses_of(whole)[checkpoint.step :])
        assert contract.last(rest, Evaluated) == contract.last(whole, Evaluated) and not rest[-1].notes


@pytest.mark.parametrize(
    ("stream", "workers", "sharded"),
    [
        (streams.Noisy(95), 1, False),
        (streams.WithState(), 1, False),
        (streams.WithState(), 0, False),
        (streams.LosesItsBuffer(), 1, False),
        (WithAnObjectForState(), 1, False),
        (streams.InFiles(streams.UNEVEN_FILES), 2, True),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, IterableDataset) else None,
)
@pytest.mark.slow
def test_a_checkpoint_leads_to_the_same_losses(pool, stream, workers, sharded):
    assert not (failures := on_replicas(pool, 2, "gloo", resumes, stream, workers, sharded)), failures[0]


class WithNumpyState(streams.WithState):
    def state_dict(self):
        return {"next": np.int64(self.position["next"]), "generator": np.random.RandomState(0).get_state()}

    def load_state_dict(self, state):
        self.position = {"next": int(state["next"])}


@pytest.mark.parametrize("kind", [streams.WithState, WithNumpyState])
def test_a_stream_with_a_state_dict_is_not_read_again_from_its_start(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(stream_reader, "SAVING_SHARE", np.inf)
    loaded = LoadedWorkload(streams.workload(kind(log := tmp_path / "read")), Device(1), 0)
    settings = dataclasses.replace(BASE, checkpoint_seconds=1e-9)
    checkpoint = contract.last(events_of(loaded, settings), Checkpointed)
    log.unlink()
    events_of(loaded, settings, checkpoint=checkpoint.state)
    assert min(map(int, log.read_text().split())) == 110 == 10 * checkpoint.step


def test_max_steps_ends_a_stream_of_unknown_length():
    loaded = LoadedWorkload(streams.workload(streams.Counting()), Device(1), 0)
    events = events_of(loaded, dataclasses.replace(BASE, steps=None, max_steps=7, eval_steps=3))
    assert [each.step for each in events if isinstance(each, Evaluated)] == [3, 6, 7]
    assert contract.last(events, TrialFinished).step == 7 and events[0].train_samples is None


class Unseeded(IterableDataset):
    def __iter__(self):
        return map(streams.sample, itertools.count(os.getpid()))


def is_refused_as_different(collective, device):
    with pytest.raises(InputError, match=r"rank 1 has other train .* seed any generator or shuffle"):
        Trainer(LoadedWorkload(streams.workload(Unseeded()), device, 1), BASE, collective)


def test_replicas_that_read_different_streams_are_refused(pool):
    assert not (failures := on_replicas(pool, 2, "gloo", is_refused_as_different)), failures[0]


@pytest.mark.parametrize(
    ("stream", "changes", "message"),
    [
        (streams.Counting(), {"steps": None, "schedule": "cosine"}, "has to know its length"),
        (streams.Counting(), {"steps": None, "epochs": 0.5}, "epochs: .* Set steps or samples"),
        (streams.Counting(), {"warmup_epochs": 0.5}, "Set warmup_steps"),
        (streams.Counting(), {"evals_per_epoch": 2}, "Set eval_steps"),
        (streams.Counting(), {"shard_stream": True}, "needs a method shard"),
        (streams.InFiles([range(9)]), {"shard_stream": True, "devices": 2}, "need a shard each, and train has 1"),
        (contract.classes(), {"shard_stream": True}, "not an IterableDataset"),
        (streams.Counting(0), {}, "train has no samples"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(stream, changes, message):
    with pytest.raises(InputError, match=message):
        events_of(LoadedWorkload(streams.workload(stream), Device(1), 0), dataclasses.replace(BASE, **changes))


class Breaks(streams.Counting):
    def __iter__(self):
        yield from itertools.islice(super().__iter__(), 600)
        raise OSError("the connection was reset")


def test_an_error_in_the_stream_shows_the_users_line():
    with pytest.raises(LoaderError, match=r'(?s)The stream failed: OSError.*raise OSError\("the connection'):
        events_of(LoadedWorkload(streams.workload(Breaks()), Device(1), 1), dataclasses.replace(BASE, batch_size=100))
