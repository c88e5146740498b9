import gc
import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import raydp
from raydp.cluster.node_data import MIN_BYTES, share_on_node
from tests.support.helpers import ROOT


def shared_files(process="self"):
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    return [line.split()[4] for line in lines if "memfd:raydp-data" in line]


def test_equal_data_is_kept_once_with_its_values_and_its_writes_stay_private(tmp_path):
    def values(seed):
        return torch.rand(MIN_BYTES // 16, 4, generator=torch.Generator().manual_seed(seed))

    def loaded(seed):
        whole = values(seed)
        own = StorageWeakRef(whole.untyped_storage())
        train, test = (
            Subset(TensorDataset(whole[9:, :3], whole[9:, 3]), [0]),
            TensorDataset(whole[:9].view(torch.int32)),
        )
        share_on_node(raydp.Workload(model=list, train=train, test=test, loss=F.mse_loss), tmp_path)
        assert own.expired() and torch.equal(test.tensors[0], values(seed)[:9].view(torch.int32))
        return train.dataset.tensors[0]

    first, second, other = loaded(0), loaded(0), loaded(1)
    assert (len(shared_files()), len(set(shared_files()))) == (3, 2)
    first.zero_()
    assert torch.equal(second, values(0)[9:, :3]) and torch.equal(other, values(1)[9:, :3])
    del first, second, other
    gc.collect()
    assert not shared_files()


def test_odd_tensors_keep_their_values(tmp_path):
    array = np.arange(MIN_BYTES // 2, dtype=np.int32)
    tensors = [torch.full((MIN_BYTES // 8,), 1j).conj(), torch.from_numpy(array[:-1]), torch.from_numpy(array)]
    before, data = [each.resolve_conj().clone() for each in tensors], ConcatDataset(list(map(TensorDataset, tensors)))
    share_on_node(raydp.Workload(model=list, train=data, test=data, loss=F.mse_loss), tmp_path)
    assert all(map(torch.equal, tensors, before))


def test_replicas_of_one_node_map_one_copy(sweep, pool):
    import ray

    sweep(workload=f"{ROOT}/tests/support/models/large.py:build", devices=2, max_steps=2, test_samples=8)
    first, second = ray.get([each.actor.__ray_call__.remote(lambda _: os.getpid()) for each in pool._idle[:2]])
    assert shared_files(first) == shared_files(second) != []
