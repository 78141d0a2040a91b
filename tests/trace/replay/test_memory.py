"""A replay needs no more of the device's memory than the cell does."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .replaying import replay

MB = 1 << 20
BUILD = "model = torch.nn.Linear(1024, 1024, bias=False, device=device)\n"
OPTIMIZER = "optimizer = torch.optim.Adam(model.parameters(), foreach=False)\n"
LOOP = """for step in range(3):
    optimizer.zero_grad()
    output = model(torch.ones(2, 512, 1024, device=device))
    output.square().mean().backward()
    optimizer.step()
"""


class Peak(TorchDispatchMode):
    """The most bytes that are alive at once, of those that operations return. The host's copies are bytes."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        with torch._C.DisableTorchFunction():
            tensors = (each for each in tree_leaves(result) if isinstance(each, torch.Tensor))
            self.alive.update(each.untyped_storage() for each in tensors if each.dtype != torch.uint8)
        self.most = max(self.most, sum(storage.nbytes() for storage in self.alive))
        return result


def held(namespace):
    model, optimizer = namespace["model"], namespace["optimizer"]
    tensors = [model.weight, model.weight.grad, *optimizer.state[model.weight].values(), namespace["output"]]
    return [(id(each), each.device, each.stride(), each.sum().item()) for each in tensors]


@pytest.mark.parametrize(
    "cell",
    [
        LOOP,
        OPTIMIZER + LOOP,
        BUILD + OPTIMIZER + LOOP,
        "optimizer.state.clear(); model.double().float()\n" + LOOP,
    ],
    ids=["going on", "a new optimizer", "a new model", "conversion"],
)
def test_what_the_cell_lets_go_of_is_freed_and_comes_back(cell, device):
    namespace = {"torch": torch, "device": device}
    with Peak() as peak:
        exec(BUILD + OPTIMIZER + LOOP, namespace)
        peak.most = 0
        exec(cell, namespace)
        really, peak.most, before = peak.most, 0, held(namespace)
        outcome = replay(cell, namespace)
    assert (outcome.trace.steps, outcome.not_undone) == (3, [])
    assert 16 * MB < peak.most < really + MB
    assert held(namespace) == before
