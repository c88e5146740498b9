"""Wraps the few functions of torch through which every training loop goes, whatever library drives it.

A wrapper passes on its arguments, its result and its exceptions untouched. If the probe's own code raises, the probe
says why and turns itself off.
"""

import atexit
import contextlib
import functools
import os
import re
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter, _DatasetKind

from .channel import Channel
from .recorder import Recorder
from .tensors import is_plain
from .waiting import after_import

Function = Callable[..., Any]

_COLLECTIVE = re.compile(r"_?(all_?reduce|all_?gather|all_?to_?all|reduce|broadcast|barrier|gather|scatter)")


class Hooks:
    """Holds the wrappers. Each takes the function that it wraps, and then that function's arguments."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.on = True
        self.inside = False  # a forward pass, a backward pass or a loader, whose own calls of modules do not count
        self._in_backward = False
        self._updating: list[int] = []  # the optimizers whose `step` is running, as one may wrap another
        self._enter = functools.partial(self.safely, recorder.timeline.enter)

    def safely(self, function: Function, *arguments: Any) -> Any:
        """Returns what the probe's own `function` returns, or None if the probe is off or has just failed."""
        if not self.on:
            return None
        try:
            return function(*arguments)
        except Exception as error:
            self.turn_off()
            with contextlib.suppress(OSError):
                self.recorder.channel.send("facts", broken=f"{type(error).__name__}: {error}")
            return None

    def turn_off(self) -> None:
        """Makes every wrapper do nothing of its own."""
        self.on = False

    def _is_trainer(self) -> bool:
        """Returns whether this thread is the one that trains, or works for it in a backward pass."""
        return self.on and (self._in_backward or threading.get_ident() == self.recorder.thread)

    def call_module(self, call: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Times a forward pass."""
        if not self._is_trainer():
            return call(module, *args, **kwargs)
        self.inside = True
        following = self.safely(self.recorder.before_forward, module, (args, kwargs))
        try:
            return call(module, *args, **kwargs)
        finally:
            self.inside = False
            if following:
                self.safely(self.recorder.after_forward, following)

    def backward(self, backward: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Times a backward pass, and apart from it the wait for other ranks' gradients at its end."""
        if self._in_backward or not self.on:
            return backward(*args, **kwargs)
        loss = args[0] if args else kwargs.get("tensors")
        self.safely(self.recorder.before_backward, loss)
        handle = self.safely(self._watch_for_last_gradient, loss)
        was_inside, self.inside, self._in_backward = self.inside, True, True
        try:
            return backward(*args, **kwargs)
        finally:
            self.inside, self._in_backward = was_inside, False
            if handle:
                handle.remove()
            self._wait(False, "optimizer")

    def _watch_for_last_gradient(self, loss: Any) -> Any:
        """Queues a callback as backward starts. It then runs before the one in which DDP waits for its allreduces."""
        if not (is_plain(loss) and loss.grad_fn and torch.distributed.is_available()):
            return None
        if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
            return None
        engine = torch.autograd.Variable._execution_engine
        return loss.grad_fn.register_prehook(lambda _: engine.queue_callback(lambda: self._wait(True, "allreduce")))

    def _wait(self, waiting: bool, part: str) -> None:
        if self.on:
            self.recorder.control.waiting = waiting
            self._enter(part)

    def collective(self, collective: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Counts the time of a collective, or of waiting for one, as `allreduce`."""
        if not self._is_trainer() or (before := self.recorder.timeline.part) == "allreduce":
            return collective(*args, **kwargs)
        self._wait(True, "allreduce")
        try:
            return collective(*args, **kwargs)
        finally:
            self._wait(False, before)

    def before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Runs before each `optimizer.step`."""
        if id(optimizer) in self._updating:  # an earlier call ended in an exception
            self._updating.clear()
        self._updating.append(id(optimizer))
        self._enter("optimizer")

    def after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Runs after each `optimizer.step`."""
        self._updating = self._updating[:-1]
        if not self._updating:
            self.safely(self.recorder.updated, optimizer)

    def zero_grad(self, zero_grad: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Notes that gradients are cleared."""
        self.safely(self.recorder.gradients_cleared)
        return zero_grad(*args, **kwargs)

    def scale(self, scale: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Notes the loss as it is before a GradScaler multiplies it."""
        if self.on and args and is_plain(args[0]):
            self.recorder.unscaled_loss = args[0].detach()
        return scale(scaler, *args, **kwargs)

    def scaled_step(self, step: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Ends the step even if the GradScaler skips the update, so that its samples do not join the next step's."""
        before = self.recorder.updates
        result = step(scaler, *args, **kwargs)
        if self.recorder.updates == before:
            optimizer = args[0] if args else kwargs.get("optimizer")
            self.safely(self.recorder.updated, getattr(optimizer, "optimizer", optimizer))
        return result

    def iterate(self, iterate: Function, loader: DataLoader[Any], /) -> Any:
        """Times the start of a loader's workers, and ties its iterator to it."""
        source = self.safely(self.recorder.loaders.begin_epoch, loader)
        iterator = self._loading(iterate, loader)
        self.safely(setattr, iterator, "_raydp_source", source)
        return iterator

    def next_indices(self, next_indices: Function, iterator: Any, /) -> Any:
        """Notes the size of each batch that a sampler asks for. Workers deliver them later, in the same order."""
        indices = next_indices(iterator)
        self.safely(_note_size, iterator, indices)
        return indices

    def next_batch(self, next_batch: Function, iterator: Any, /) -> Any:
        """Times the wait for a batch, and notes the batch."""
        if not (source := getattr(iterator, "_raydp_source", None)):
            return next_batch(iterator)
        try:
            batch = self._loading(next_batch, iterator)
        except StopIteration:
            self.safely(self.recorder.end_epoch, source)
            raise
        sizes = getattr(iterator, "_raydp_sizes", (None, None))[1]
        self.safely(self.recorder.loaders.drew, source, batch, sizes.popleft() if sizes else None)
        return batch

    def _loading(self, load: Function, subject: Any) -> Any:
        if self.inside or not self._is_trainer():
            return load(subject)
        before, self.inside = self.recorder.timeline.part, True
        self.recorder.control.activity += 1
        self._enter("data")
        try:
            return load(subject)
        finally:
            self.inside = False
            self._enter("loss" if before == "loss" else "other")

    def exit(self, exit: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Sends the last steps of a script that ends with `os._exit`, which runs no exit handlers."""
        if self._is_trainer():
            self.safely(self.recorder.finish)
        return exit(*args, **kwargs)

    def save(self, save: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Counts the time as saving, from now until the script loads a batch or runs a model."""
        if self._is_trainer() and not self.inside and self.recorder.timeline.part != "saving":
            self.recorder.saves += 1
            self._enter("saving")
        return save(*args, **kwargs)


def _note_size(iterator: Any, indices: Any) -> None:
    if iterator._auto_collation and iterator._dataset_kind == _DatasetKind.Map and hasattr(indices, "__len__"):
        if getattr(iterator, "_raydp_sizes", (None,))[0] is not iterator._sampler_iter:  # a new epoch
            iterator._raydp_sizes = iterator._sampler_iter, deque()
        iterator._raydp_sizes[1].append(len(indices))


def _wrap(owner: Any, name: str, hook: Function) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _hide_from_the_compiler() -> None:
    """Keeps `torch.compile` from tracing the probe's functions."""
    with contextlib.suppress(Exception):
        torch._dynamo.trace_rules.add(str(__package__))


def install(channel: Channel) -> None:
    """Installs the hooks. Call it right after torch has been imported, before its compiler notes what it finds."""
    hooks, call = Hooks(Recorder(channel)), torch.nn.Module.__call__

    # Every layer comes through here. While torch's own function only passes the call on, this takes its place.
    passes_on = set(call.__code__.co_names) == {"_compiled_call_impl", "_call_impl"}

    @functools.wraps(call)
    def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not hooks.inside:
            return hooks.call_module(call, module, *args, **kwargs)
        if passes_on and module._compiled_call_impl is None:
            return module._call_impl(*args, **kwargs)
        return call(module, *args, **kwargs)

    torch.nn.Module.__call__ = call_module  # type: ignore[method-assign]
    _wrap(torch.autograd, "backward", hooks.backward)
    register_optimizer_step_pre_hook(hooks.before_update)
    register_optimizer_step_post_hook(hooks.after_update)
    _wrap(torch.optim.Optimizer, "zero_grad", hooks.zero_grad)
    _wrap(torch.nn.Module, "zero_grad", hooks.zero_grad)
    _wrap(torch.amp.GradScaler, "scale", hooks.scale)
    _wrap(torch.amp.GradScaler, "step", hooks.scaled_step)
    _wrap(DataLoader, "__iter__", hooks.iterate)
    _wrap(_BaseDataLoaderIter, "_next_index", hooks.next_indices)
    _wrap(_BaseDataLoaderIter, "__next__", hooks.next_batch)
    _wrap(torch.nn.Module, "state_dict", hooks.save)
    _wrap(torch.serialization, "save", hooks.save)
    torch.save = torch.serialization.save  # as one object, or it could not be pickled for a process pool
    if torch.distributed.is_available():
        # The methods are wrapped, because torch.compile recognises the functions that call them by their identity.
        for name in filter(_COLLECTIVE.match, dir(torch.distributed.ProcessGroup)):
            _wrap(torch.distributed.ProcessGroup, name, hooks.collective)
        _wrap(torch.distributed.Work, "wait", hooks.collective)
        _wrap(torch.distributed, "_broadcast_coalesced", hooks.collective)
    sharded = "torch.distributed.fsdp.sharded_grad_scaler"
    after_import(sharded, lambda: hooks.safely(_wrap, sys.modules[sharded].ShardedGradScaler, "scale", hooks.scale))
    after_import("torch._dynamo", _hide_from_the_compiler)
    os.register_at_fork(after_in_child=hooks.turn_off)
    _wrap(os, "_exit", hooks.exit)
    atexit.register(hooks.safely, hooks.recorder.finish)
