"""Python gives a dead object's address to a new one. The new tensor must not get the dead one's record."""

import pytest
import torch
from torch import nn
from torch.utils import swap_tensors

import gradlint
from gradlint.trace.tracer import Tracer


class Quantized(nn.Parameter):
    """Made without `Parameter.__new__`, as the weights of bitsandbytes are."""

    def __new__(cls, data):
        return torch.Tensor._make_subclass(cls, data, True)


def leaf():
    return torch.ones(2, requires_grad=True)


def successor(dying, make):
    """Empty this list of tensors, and make one at an address that it frees."""
    freed, others = set(map(id, dying)), []
    dying.clear()
    while id(made := make()) not in freed:
        others.append(made)
        assert len(others) < 200_000, "no address was used again"
    return made


def train(optimizer, loss):
    for _ in range(2):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def test_an_input_is_not_taken_for_a_dead_parameter():
    model = nn.Linear(2, 1)
    with gradlint.watch() as report:
        x = successor([nn.Parameter(torch.ones(2)) for _ in range(50)], leaf)
        train(torch.optim.SGD(model.parameters()), lambda: model(x).sum())
    assert report.findings == []


def test_an_input_is_not_taken_for_a_leaf_of_a_dead_optimizer():
    model = nn.Linear(2, 1)
    with gradlint.watch() as report:
        used, unused = leaf(), [leaf() for _ in range(50)]
        train(torch.optim.SGD([used, *unused]), used.sum)
        x = successor(unused, leaf)
        train(torch.optim.SGD(model.parameters()), lambda: model((2 * x).detach()).sum())
    assert report.findings == []


def test_a_parameter_is_not_taken_for_a_dead_input():
    model, head = nn.Linear(2, 2), nn.Linear(2, 1, bias=False)
    with gradlint.watch() as report:
        inputs = [leaf() for _ in range(50)]
        sum(inputs).sum().backward()
        head.weight = successor(inputs, lambda: Quantized(torch.ones(1, 2)))
        train(torch.optim.SGD(model.parameters()), lambda: head(model(torch.ones(2))).sum())
    assert [finding.code for finding in report.findings] == ["GL302"]


def test_a_lazy_parameter_keeps_its_record_when_it_changes_class():
    with gradlint.watch() as report:
        model = nn.LazyLinear(1, bias=False)
        model.weight.requires_grad = False
        optimizer, x = torch.optim.SGD(model.parameters()), leaf()
        train(optimizer, lambda: model(x).sum())
    (finding,) = report.findings
    assert (finding.code, finding.span.line.strip()) == ("GL301", "model.weight.requires_grad = False")


def test_a_leaf_keeps_its_record_from_one_optimizer_to_the_next():
    def fit(loss):
        train(torch.optim.SGD([shape, pose]), loss)

    shape, pose = leaf(), leaf()
    with gradlint.watch() as report:
        fit(lambda: (shape * pose.detach()).sum())
        fit(lambda: (shape * pose).sum())
    assert report.findings == []


@pytest.mark.parametrize("rounds", [1, 3], ids=["deep tier", "cheap tier"])
def test_knowing_a_tensor_does_not_keep_it_from_being_swapped(rounds):
    """`swap_tensors` was imported before the trace began, so no patch of that name reaches it."""
    held = leaf()
    optimizer = torch.optim.SGD([held])
    with gradlint.watch() as report:
        for _ in range(rounds):
            train(optimizer, held.sum)
        cut = (2 * held).detach()
        swap_tensors(cut, torch.zeros(2))
        swap_tensors(held, 3 * torch.ones(2))
    assert (held.tolist(), cut.tolist(), report.findings) == ([3, 3], [0, 0], [])


def test_a_leaf_can_be_swapped_after_the_trace():
    held = leaf()
    with (tracer := Tracer()):
        train(torch.optim.SGD([held]), held.sum)
    swap_tensors(held, torch.zeros(2))
    assert (held.tolist(), tracer.trace.steps) == ([0, 0], 2)
