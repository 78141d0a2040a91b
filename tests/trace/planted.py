"""A model with three faults to switch on, for every way of compiling, sharding and launching it.

It imports nothing of the tests', since launchers run a copy of it.
"""

import torch
from torch import nn

STEPS = 5


class Net(nn.Module):
    def __init__(self, is_faulty):
        super().__init__()
        torch.manual_seed(0)
        self.is_faulty = is_faulty
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.body, self.side, self.head = nn.Linear(4, 8), nn.Linear(4, 8), nn.Linear(8, 2)
        self.gain = nn.LayerNorm(8)

    def forward(self, x):
        hidden = self.body(self.frozen(x)).tanh()
        side = self.side(x)  # GL308
        penalised = hidden.detach() if self.is_faulty else hidden  # GL101
        output = self.head(self.gain(hidden if self.is_faulty else hidden + side))
        return (output - x[:, :2]).square().mean() + 0.1 * penalised.square().mean()


def make_optimizer(model, is_faulty):
    chosen = [each for name, each in model.named_parameters() if not (is_faulty and "gain" in name)]
    return torch.optim.AdamW(chosen, lr=0.01, weight_decay=0)  # GL302


def batches(rank=0):
    return torch.randn(STEPS, 6, 4, generator=torch.Generator().manual_seed(rank))


def train(model, optimizer, rank=0, device="cpu"):
    for x in batches(rank):
        optimizer.zero_grad()
        model(x.to(device)).backward()
        optimizer.step()
