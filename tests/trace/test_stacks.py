"""Warnings and tracebacks name the user's lines, as they do untraced."""

import traceback
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional

import gradlint


def warn():
    x = torch.ones(2, 1, requires_grad=True)
    for _ in range(2):
        torch.tensor(x)  # from C++
        torch.tensor(x)
        functional.mse_loss(x, torch.ones(2))  # from Python, for its caller
        assert (x * 2).grad is None


@pytest.mark.parametrize("action", ["always", "default"])
def test_warnings_are_the_same(action):
    def said(context):
        with warnings.catch_warnings(record=True) as caught, context:
            warnings.simplefilter(action)
            warn()
        return [(each.filename, each.lineno, str(each.message)) for each in caught]

    untraced = said(nullcontext())
    assert said(gradlint.watch()) == untraced
    assert len(untraced) == (8 if action == "always" else 4)


@pytest.mark.parametrize(
    "fail",
    [lambda x: x @ torch.ones(3), lambda x: functional.dropout(x, 2), lambda x: x.backward()],
    ids=["C++", "Python", "backward"],
)
def test_a_traceback_is_the_same(fail):
    def frames(context):
        with pytest.raises((RuntimeError, ValueError)) as raised, context:
            fail(torch.ones(2, requires_grad=True))
        return [(each.filename, each.lineno) for each in traceback.extract_tb(raised.value.__traceback__)]

    assert frames(gradlint.watch()) == frames(nullcontext())
