"""What the probe adds to a step. One process takes turns with and without it, as two would differ by more than that."""

import functools
import statistics
import tempfile
import time

from benchmarks.measuring import accelerator, in_turns, ratio, row

STEPS = 10  # in a turn
MODELS = {"3 tiny layers": (1, 4, 2), "3 wide layers": (1, 1024, 64), "300 tiny layers": (150, 4, 2)}


def main(repeats: int) -> None:
    import torch
    import torch.nn.functional as F
    from torch import nn
    from torch.optim import optimizer as optimizers
    from torch.utils.data import DataLoader, TensorDataset, dataloader

    from raydp.probe import hooks
    from raydp.probe.channel import Channel

    owners = (nn.Module, torch.autograd, optimizers.Optimizer, DataLoader, dataloader._BaseDataLoaderIter)
    step_hooks = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
    before, folder = {owner: dict(vars(owner)) for owner in owners}, tempfile.TemporaryDirectory()
    hooks.install(Channel(folder.name))
    changed = [
        (owner, name, old) for owner in owners for name, old in before[owner].items() if vars(owner)[name] is not old
    ]
    wrappers, installed = [vars(owner)[name] for owner, name, _ in changed], [dict(each) for each in step_hooks]
    device = accelerator(1)
    torch.set_num_threads(1)

    def seconds_a_step(model, optimizer, loader, probed: bool) -> float:
        for (owner, name, original), wrapper in zip(changed, wrappers, strict=True):
            setattr(owner, name, wrapper if probed else original)
        for registry, ours in zip(step_hooks, installed, strict=True):
            registry.clear()
            registry.update(ours if probed else {})
        for number, (inputs, labels) in enumerate(loader):
            if number == 2:  # Python has to specialise its bytecode again after the switch
                began = time.perf_counter()
            optimizer.zero_grad()
            F.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
            optimizer.step()
        return (time.perf_counter() - began) / STEPS

    for name, (pairs, width, batch) in MODELS.items():
        hidden = [layer for _ in range(pairs) for layer in (nn.Linear(width, width), nn.Tanh())]
        model, samples = nn.Sequential(*hidden, nn.Linear(width, width)).to(device), (STEPS + 2) * batch
        loader = DataLoader(TensorDataset(torch.randn(samples, width), torch.randint(width, (samples,))), batch)
        turn = functools.partial(seconds_a_step, model, torch.optim.SGD(model.parameters(), 0.01), loader)
        times = in_turns({"without": functools.partial(turn, False), "with": functools.partial(turn, True)}, repeats)
        cost = statistics.median(one - other for one, other in zip(times["with"], times["without"], strict=True))
        medians = (statistics.median(times["without"]), statistics.median(times["with"]), cost)
        row(name, *(f"{1000 * each:.2f} ms" for each in medians), ratio(times["with"], times["without"], digits=3))
