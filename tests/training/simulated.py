"""A device that computes on the CPU, and counts what a GPU would pay for: launches, and waits of the host.

Importing this takes over PyTorch's one slot for such a device for good, so only the processes of `Processes` do it.
It has no autocast, no cuDNN and no sparse tensors, and it knows nothing of time.
"""

import contextlib
import ctypes
import functools
import time
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from raydp.collectives.protocol import Collective
from raydp.training.devices import Cuda, Device

_setup_privateuseone_for_python_backend("simulated")
torch.autograd.set_multithreading_enabled(False)  # autograd's threads would ask the device for streams
torch.set_num_threads(1)  # the ranks share the cores

TARGET = torch.device("simulated", 0)
BUSY_LAUNCHES = 100  # with this many queued after an event, waiting for it leaves no GPU idle

launches, waits = Counter(), Counter()

ONLY_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
NO_KERNEL = {"empty", "empty_strided"}
TELL_THE_HOST = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "bincount"}
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
DLPACK_DEVICE_OFFSET, DLPACK_EXTENSION_DEVICE = 8, 12


def is_here(value):
    return isinstance(value, torch.Tensor) and value.device.type == TARGET.type


def as_cpu(tensor):
    """Returns a CPU tensor over the same memory, which `tensor` goes on owning."""
    memory = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("cpu"), memory.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


def adopted(tensor):
    """Returns a tensor of this device that owns the memory of a CPU tensor. Only DLPack can relabel memory."""
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = address_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(address + DLPACK_DEVICE_OFFSET).value = DLPACK_EXTENSION_DEVICE
    return torch.ops.aten.as_strided.default.redispatch(
        CPU_KERNELS, torch._C._from_dlpack(capsule), tensor.shape, tensor.stride(), tensor.storage_offset()
    )


def count(name, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    from_the_host = any(tensor.dim() and not is_here(tensor) for tensor in tensors)
    indexes = name in ("index", "_index_put_impl_")
    if from_the_host and not indexes:
        raise RuntimeError(f"{name} has tensors on two devices.")
    by_mask = indexes and any(index is not None and index.dtype == torch.bool for index in args[1])
    if name in TELL_THE_HOST or from_the_host or by_mask:
        waits[name] += 1
    if name.startswith("_foreach_") and not has_one_kernel(args):
        launches[name] += len(args[0])
    elif name not in NO_KERNEL:
        launches[name] += 1


def layout(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def has_one_kernel(args):
    """Returns whether CUDA has its fast path for the lists: one dtype in each, and the same layouts in all."""
    lists = [each for each in args if isinstance(each, list | tuple) and each and is_here(each[0])]
    layouts = [list(map(layout, each)) for each in lists]
    return all(len({t.dtype for t in each}) == 1 for each in lists) and all(each == layouts[0] for each in layouts)


def kernel(operator, *args, **kwargs):
    name = operator.overloadpacket.__name__
    if name in ONLY_METADATA:
        return operator.redispatch(CPU_KERNELS, *args, **kwargs)
    count(name, args, kwargs)
    originals = []

    def lend(value):
        if is_here(value):  # an empty one may be an output that the operator resizes, for which it has to own memory
            originals.append((as_cpu(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype), value))
            return originals[-1][0]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def take_back(value):
        if not isinstance(value, torch.Tensor):
            return value
        given = [original for lent, original in originals if lent is value]
        if given and given[0].shape != value.shape:
            given[0].data = adopted(value)
        return given[0] if given else adopted(value)

    return tree_map(take_back, operator(*tree_map(lend, args), **tree_map(lend, kwargs)))


def copy(source, target, non_blocking=False):
    if is_here(source) == is_here(target) or non_blocking:
        launches["copy"] += 1
    else:
        waits["download" if is_here(source) else "upload"] += 1
    (as_cpu(target) if is_here(target) else target).copy_(as_cpu(source) if is_here(source) else source)
    return target


def converted(source, non_blocking=False, **options):
    """PyTorch's own `_to_copy` would ask this device for pinned memory."""
    kept = {name: value for name, value in options.items() if value is not None}
    return copy(source, torch.empty_like(source, **kept), non_blocking)


def registered():
    """Each operator that is one launch on a GPU is named, or PyTorch would make it of several others."""
    anything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    anything.fallback(kernel, "PrivateUse1")
    aten.impl("_copy_from", copy, "PrivateUse1")
    aten.impl("_to_copy", converted, "PrivateUse1")
    for full_name in (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")):
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
        is_basic = has("CPU") and not has("CompositeImplicitAutograd")
        if is_basic or name.startswith("_foreach_") or name in ("convolution", "convolution_backward"):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            aten.impl(operator, functools.partial(kernel, operator), "PrivateUse1")
    return anything, aten


LIBRARIES = registered()  # which hold the kernels


class Event:
    def __init__(self):
        self._launches, self._time = launches.total(), time.perf_counter()

    def synchronize(self):
        if launches.total() - self._launches < BUSY_LAUNCHES:
            waits["event"] += 1

    def elapsed_time(self, later):
        return (later._time - self._time) * 1000


class Simulated(Cuda):
    """`Cuda`, but for the methods that call `torch.cuda`."""

    target = data_target = TARGET
    name = "a simulated GPU"
    events = 0
    __init__, begin_trial, seed, holds = Device.__init__, Device.begin_trial, Device.seed, Device.holds
    reset_peak_memory, peak_memory, graph_memory = Device.reset_peak_memory, Device.peak_memory, Device.graph_memory

    def upload(self, tensor):
        return tensor.to(TARGET, non_blocking=True)

    def mark(self):
        self.events += 1
        return Event()

    def synchronize(self):
        waits["synchronize"] += 1


class LikeNccl(Collective):
    """Exchanges the device's tensors over a real group. That counts as a launch, and using `host` as a wait."""

    def __init__(self, group):
        self._group, self.rank, self.size = group, group.rank, group.size

    @property
    def host(self):
        waits["host allreduce"] += 1
        return self._group

    def allreduce(self, tensor, op="sum"):
        self.start_allreduce(tensor, op)()

    def start_allreduce(self, tensor, op="sum"):
        launches["allreduce"] += 1
        self._group.allreduce(as_cpu(tensor), op)
        return lambda: None

    def broadcast(self, tensor):
        self._group.broadcast(as_cpu(tensor))

    def close(self):
        self._group.close()


@contextlib.contextmanager
def counting():
    """Yields two counters, which get the block's launches and waits when it ends."""
    before, found = (launches.copy(), waits.copy()), (Counter(), Counter())
    yield found
    found[0].update(launches - before[0])
    found[1].update(waits - before[1])
