"""Lets torch's own `DataParallel` run two replicas on a CPU.

Its Python code runs as it is: `scatter`, `replicate`, `parallel_apply`, `gather`, their threads and their
autograd functions, but for the checks that refuse a CPU. Only the copies between devices are stood in for.
"""

import inspect
import textwrap
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.parallel import _functions, comm


@contextmanager
def unseen():
    """As torch's C++ code is by a function mode."""
    with torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def broadcast_coalesced(tensors, devices):
    """The first device gets the tensors themselves."""
    with unseen():
        return [list(tensors), *([each.clone() for each in tensors] for _ in devices[1:])]


def reduce_add_coalesced(inputs, destination):
    with unseen():
        return tuple(map(sum, zip(*inputs, strict=True)))


def scatter(tensor, devices, sizes, dim, streams):
    with unseen():
        parts = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
        return tuple(each.clone() for each in parts)


def gather(tensors, dim, destination):
    with unseen():
        return torch.cat(tensors, dim)


def allowing_a_cpu(function):
    source, scope = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count('i.device.type != "cpu"') == 1
    exec(source.replace('i.device.type != "cpu"', "True"), vars(_functions), scope)
    return scope["forward"]


class Accelerator:
    """What `parallel_apply` asks of `torch.accelerator`, or in older releases of `torch.cuda`."""

    type = "cpu"
    current_stream = device_index = device = stream = staticmethod(lambda _: nullcontext())
    is_available = staticmethod(lambda: True)
    current_accelerator = classmethod(lambda cls: cls)


class Torch:
    accelerator = cuda = Accelerator

    def __getattr__(self, name):
        return getattr(torch, name)


@contextmanager
def on_a_cpu():
    """Gives what to call in place of `nn.DataParallel`."""

    def wrap(module):
        wrapper = nn.DataParallel(nn.Identity())
        wrapper.module, wrapper.device_ids, wrapper.output_device = module, [0, 1], 0
        wrapper.dim, wrapper.src_device_obj = 0, torch.device("cpu")
        return wrapper

    with ExitStack() as stack:
        for function in (broadcast_coalesced, reduce_add_coalesced, scatter, gather):
            stack.enter_context(patch.object(comm, function.__name__, function))
        for kind in (_functions.Broadcast, _functions.Gather):
            stack.enter_context(patch.object(kind, "forward", allowing_a_cpu(kind.forward)))
        stack.enter_context(patch.object(import_module("torch.nn.parallel.parallel_apply"), "torch", Torch()))
        stack.enter_context(patch.object(torch.accelerator, "is_available", lambda: False))
        yield wrap
