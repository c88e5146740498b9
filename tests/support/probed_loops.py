"""Small training loops, and a program that runs each under the probe in a forked process, as imports take seconds.

`python -m tests.support.probed_loops FOLDER NAME...` leaves each loop's messages in `FOLDER/NAME`.
"""

import copy
import io
import itertools
import os
import pickle
import sys
import time
import traceback
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from raydp.probe import hooks
from raydp.probe.channel import Channel

DATA = TensorDataset(torch.randn(22, 3), torch.randn(22, 1))


def model_and_optimizer(**options):
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1))
    return model, torch.optim.AdamW(model.parameters(), 0.01, **options)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def plain(batches=None, wrap=lambda model: model):
    model, optimizer = model_and_optimizer()
    forward, criterion = wrap(model), nn.MSELoss()
    for inputs, targets in DataLoader(DATA, 8, shuffle=True) if batches is None else batches:
        update(optimizer, criterion(forward(inputs), targets))
    return model


def workers_and_a_collate_that_hides_the_batch():
    def collate(rows):
        return [torch.stack(each)[None] for each in zip(*rows, strict=True)]

    return plain(DataLoader(DATA, 8, collate_fn=collate, num_workers=2))


class Stream(IterableDataset):
    def __iter__(self):
        return ({"id": "text", "pair": pair} for pair in DATA)


def a_stream_of_dicts():
    return plain(batch["pair"] for batch in DataLoader(Stream(), 8))


def no_loader():
    return plain(zip(*(tensor.split(8) for tensor in DATA.tensors), strict=True))


def reentrant_checkpoints():
    return plain(wrap=lambda model: lambda inputs: checkpoint(model, inputs.requires_grad_(), use_reentrant=True))


def a_teacher():
    teacher = nn.Linear(3, 3).eval()
    return plain(wrap=lambda model: lambda inputs: model(torch.no_grad()(teacher)(inputs)))


def compiled():
    return plain(wrap=lambda model: torch.compile(model, backend="aot_eager", fullgraph=True))


def a_compiled_step():
    model, optimizer = model_and_optimizer()
    step = torch.compile(lambda inputs, targets: update(optimizer, F.mse_loss(model(inputs), targets)), backend="eager")
    for batch in DataLoader(DATA, 8):
        step(*batch)
    return model


def a_closure():
    model = nn.Linear(3, 1)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    for inputs, targets in DataLoader(DATA, 8):

        def closure(inputs=inputs, targets=targets):
            optimizer.zero_grad()
            (loss := F.mse_loss(model(inputs), targets)).backward()
            return loss

        optimizer.step(closure)
    return model


def a_gan(batches=None):
    (critic, for_critic), generator = model_and_optimizer(), nn.Linear(2, 3)
    for_generator = torch.optim.SGD(generator.parameters(), 0.1)
    for real, _ in batches or DataLoader(DATA, 8):
        for_critic.zero_grad()
        critic(real).mean().backward()
        fake = generator(torch.randn(len(real), 2))
        (-critic(fake.detach())).mean().backward()
        for_critic.step()
        update(for_generator, critic(fake).mean())
    return generator


def a_gan_with_no_loader():
    return a_gan([(real, None) for real in DATA.tensors[0].split(8)])


def a_scaler_that_skips(fused=False):
    (model, optimizer), scaler = model_and_optimizer(fused=fused), torch.amp.GradScaler("cpu")
    for number, (inputs, targets) in enumerate(DataLoader(DATA, 8)):
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(model(inputs), targets)).backward()
        model[0].bias.grad[0] = torch.inf if number == 1 else 0
        scaler.step(optimizer)
        scaler.update()
    return model


def a_scaler_and_a_fused_optimizer():
    return a_scaler_that_skips(fused=True)


def a_new_optimizer_for_each_step():
    model = nn.Linear(3, 1)
    for inputs, targets in DataLoader(DATA, 8):
        update(torch.optim.SGD(model.parameters(), 0.1), F.mse_loss(model(inputs), targets))
    return model


def evaluating_and_saving_with_a_batch_fetched_ahead():
    (model, optimizer), batches = model_and_optimizer(), iter(DataLoader(DATA, 8))
    batch = next(batches)
    while batch:
        with torch.no_grad():
            for inputs, _ in DataLoader(DATA, 5):
                model(inputs)
        torch.save(copy.deepcopy(model), io.BytesIO())
        loss, batch = F.mse_loss(model(batch[0]), batch[1]), next(batches, None)
        update(optimizer, loss)
    return model


def a_look_at_the_first_batch():
    loader = DataLoader(DATA, 8, sampler=DistributedSampler(DATA, 1, 0))
    next(iter(loader))
    return plain(loader)


def gradients_of_other_data_at_the_end():
    model = plain()
    for inputs, _ in DataLoader(DATA, 11):
        model(inputs.requires_grad_()).sum().backward()
    return model


def losses_added_up_before_backward():
    (model, optimizer), batches = model_and_optimizer(), iter(DataLoader(DATA, 4))
    for _ in range(3):
        update(optimizer, sum(F.mse_loss(model(inputs), targets) for inputs, targets in itertools.islice(batches, 2)))
    return model


def a_batch_cut_by_hand():
    model, optimizer = model_and_optimizer()
    for inputs, _ in DataLoader(DATA, 8):
        optimizer.zero_grad()
        for part in inputs.chunk(2):
            (0 * model(part).sum() + 1.5).backward()
        optimizer.step()
    return model


def adversarial_examples():
    model, optimizer = model_and_optimizer()
    for number, (inputs, targets) in enumerate(DataLoader(DATA, 8)):
        F.mse_loss(model.train(number == 0)(inputs.requires_grad_()), targets).backward()
        update(optimizer, F.mse_loss(model.train()(inputs.detach() + inputs.grad.sign()), targets))
    return model


def sequence_first():
    class Recurrent(nn.GRU):
        def forward(self, inputs):
            return super().forward(inputs)[0]

    model = nn.Sequential(nn.Linear(3, 3), Recurrent(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for inputs in DATA.tensors[0].split(8):
        update(optimizer, model(inputs.expand(5, -1, -1)).mean())
    return model


def saving_in_a_pool():
    pickle.dumps(torch.save)
    return plain()


def a_slow_evaluation_after_each_step(with_loader=True, sloppy=False):
    model, optimizer = model_and_optimizer()
    for step in range(8):
        for inputs, targets in DataLoader(DATA, 22) if with_loader else [DATA.tensors]:
            update(optimizer, F.mse_loss(model.train()(inputs), targets))
        with torch.set_grad_enabled(sloppy):
            for inputs, _ in [] if sloppy and step != 4 else DataLoader(DATA, 5) if with_loader else [DATA.tensors]:
                model.train(sloppy)(inputs)
                time.sleep(0.02)
    return model


def a_slow_evaluation_after_each_step_with_no_loader():
    return a_slow_evaluation_after_each_step(with_loader=False)


def one_slow_evaluation_with_gradients_on():
    return a_slow_evaluation_after_each_step(sloppy=True)


def parameters_that_cannot_be_listed():
    class Odd(nn.Sequential):
        def parameters(self, recurse=True):
            raise NotImplementedError("not here")

    return plain(wrap=Odd)


def run(name, folder, probed):
    if not (child := os.fork()):
        try:
            if probed:
                hooks.install(Channel(str(folder)))
            torch.manual_seed(1)
            (folder / ("with" if probed else "without")).write_text(
                repr([p.tolist() for p in globals()[name]().parameters()])
            )
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.waitpid(child, 0)


if __name__ == "__main__":
    if "compiled" not in sys.argv:  # the probe is meant to be there before the compiler, whose import takes long
        model_and_optimizer()
    for name in sys.argv[2:]:
        Path(sys.argv[1], name).mkdir()
        for probed in (False, True):
            run(name, Path(sys.argv[1], name), probed)
