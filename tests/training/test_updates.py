"""Updates stay right where a kernel or autograd takes a short cut through memory."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from raydp.collectives.protocol import SingleProcess
from raydp.core.events import Checkpointed
from raydp.core.settings import Settings
from raydp.training.devices import Device
from tests.training import contract


def test_fused_adam_follows_plain_pytorch_with_a_transposed_sparse_embedding():
    def model():
        return nn.Embedding.from_pretrained(torch.randn(3, 11).T, freeze=False, sparse=True)

    torch.manual_seed(1)
    work = contract.workload(model, TensorDataset(torch.randint(11, (47,)), torch.randint(3, (47,))))
    settings = Settings(batch_size=9, optimizer="adamw", lr=0.1, max_steps=4)
    contract.follow_plain(SingleProcess(), Device(1), work, settings, 1e-5)


def test_a_checkpoint_resumes_in_another_memory_format():
    class Contiguous(Device):
        def prefers_channels_last(self, precision):
            return False

    torch.manual_seed(1)
    data = TensorDataset(torch.randn(40, 3, 4, 4), torch.randint(3, (40,)))
    work = contract.workload(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 3)), data)
    settings = Settings(batch_size=8, epochs=2, optimizer="adam", lr=0.01)
    whole, events = contract.run(SingleProcess(), Contiguous(1), work, settings)
    resumed, _ = contract.run(SingleProcess(), Device(1), work, settings, contract.last(events, Checkpointed).state)
    assert not resumed.model[0].weight.is_contiguous()
    torch.testing.assert_close(resumed.model[0].weight, whole.model[0].weight)


def test_clipping_the_gradient_of_a_single_weight_does_not_scale_later_steps():
    class Offset(nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = nn.Parameter(torch.zeros(1))

        def forward(self, outputs, labels):
            return F.cross_entropy(outputs, labels, reduction="sum") + self.offset, len(labels)

    device = Device(1)
    contract.run(SingleProcess(), device, contract.workload(loss=Offset()), Settings(batch_size=8, grad_clip=0.01))
    contract.follow_plain(SingleProcess(), device, contract.workload(), Settings(batch_size=8, max_steps=2), 1e-5)
