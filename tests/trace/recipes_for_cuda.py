"""Correct training programs that only a GPU can run."""

from functools import partial

import torch
from torch import nn

from .recipes import compiled
from .runs import adam, loop, mlp, save


class Split(nn.Module):
    """Its first layer stays in host memory, so a backward pass runs on two threads."""

    def __init__(self):
        super().__init__()
        self.stem, self.rest = nn.Linear(4, 4), mlp().cuda()

    def forward(self, x):
        return self.rest(self.stem(x.cpu()).cuda())


def split_across_devices(run):
    model = run.start(Split())
    optimizer = adam(model)
    loop(run, model, optimizer)
    return save(run, model, optimizer)


def on_a_side_stream(run):
    model = run.start(mlp().cuda())
    optimizer, stream = adam(model), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        loop(run, model, optimizer)
    torch.cuda.current_stream().wait_stream(stream)
    return save(run, model, optimizer)


def graphed_model(run):
    model = run.start(mlp().cuda())
    optimizer = adam(model)
    loop(run, torch.cuda.make_graphed_callables(model, (torch.randn(6, 4, device="cuda"),)), optimizer)
    return save(run, model, optimizer)


EAGER = {"split": split_across_devices, "side-stream": on_a_side_stream, "graphed-model": graphed_model}
COMPILED = {"inductor": compiled, "reduce-overhead": partial(compiled, mode="reduce-overhead")}
