"""The picture counts a loss's terms, however the sum is written."""

import operator
import runpy
import sys
from functools import reduce

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlint
from gradlint.core.finding import Finding, Severity, Verdict
from gradlint.core.observation import Trace
from gradlint.report import html, terminal


def spelt_out(outputs):
    return {
        "a": outputs[0].square().mean(),
        "b": outputs[1].abs().mean(),
        "c": outputs[2].exp().mean(),
        "d": outputs[3].tanh().mean(),
    }


def in_a_loop(outputs):
    return {number: F.mse_loss(each, torch.ones_like(each)) for number, each in enumerate(outputs)}


def for_each_sample(outputs):
    return {number: each.square().mean(1) for number, each in enumerate(outputs)}


def added_in_place(values):
    total = 0
    for value in values:
        total += value.mean()
    return total


class HandsOn(torch.autograd.Function):
    """As the wrappers of DDP and DeepSpeed do with a model's results."""

    forward = staticmethod(lambda ctx, *tensors: tuple(each.clone() for each in tensors))
    backward = staticmethod(lambda ctx, *gradients: gradients)


SUMS = {
    "sum": sum,
    "weighted": lambda values: sum(0.5 * value for value in values) / 4,
    "in place": added_in_place,
    "reduce": lambda values: reduce(operator.add, values),
    "nested": lambda values: sum(sum(half) for half in (values[:2], values[2:])),
    "differences": lambda values: 1 - sum(values[:3]) - values[3],
    "stack": lambda values: torch.stack(values).sum(),
    "cat": lambda values: torch.cat([value.reshape(-1) for value in values]),
    "dot": lambda values: torch.stack([value.mean() for value in values]) @ torch.rand(4),
    "a constant": lambda values: sum(values) + torch.ones(()),
    "handed on": lambda values: HandsOn.apply(values[0] * 2, sum(values))[1],
}


def pictured(make_parts, combine):
    heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
    optimizer = torch.optim.SGD(heads.parameters(), lr=0.01)
    with gradlint.watch() as report:
        for _ in range(2):
            optimizer.zero_grad()
            parts = make_parts([head(torch.ones(3, 4)) for head in heads])
            combine(list(parts.values())).mean().backward()
            optimizer.step()
    return terminal.full(report.findings, report._trace), html.render(report.findings, report._trace)


@pytest.mark.parametrize("way", SUMS)
@pytest.mark.parametrize("make_parts", [spelt_out, in_a_loop, for_each_sample])
def test_four_terms_are_four(make_parts, way):
    assert "4 terms, none cut" in pictured(make_parts, SUMS[way])[0]


@pytest.mark.parametrize(
    "combine",
    [lambda values: sum(values).log(), lambda values: 1 / sum(values), lambda values: values[0] * values[1]],
)
def test_what_is_no_sum_is_one_term(combine):
    assert "1 term, none cut" in pictured(spelt_out, combine)[0]


def test_a_residual_is_no_term():
    assert "1 term, none cut" in pictured(lambda outputs: dict(enumerate(outputs)), sum)[0]


def test_a_weighted_term_is_shown_where_it_is_computed():
    _, page = pictured(spelt_out, SUMS["weighted"])
    assert page.count("reaches 2 tensors") == 4 and "tanh" in page


@pytest.mark.parametrize("cut", [torch.detach, lambda value: 2 * value.detach().requires_grad_()])
def test_a_dead_term_is_not_counted_with_the_live_ones(cut):
    for shown in pictured(in_a_loop, lambda values: sum([*values[:3], cut(values[3])])):
        assert "3 terms reach 6 tensors" in shown and "cut" in shown and "reaches nothing" not in shown


PROGRAM = """\
for _ in range(2):
    a, b, c = (head(x).square().mean() for head in heads)
    {}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
DEAD_TERMS = {
    "loss = a.exp() + 0.1 * b.detach() + c.exp()": "0.1 * b.detach()",
    "loss = b.detach() * 2 + a - c": "b.detach() * 2",
    "größe = b.detach(); loss = a + größe.exp() + c": "größe.exp()",
    "cut = b.detach()\n    weighted = cut / 2\n    loss = a + c + weighted": "weighted",
    "loss = (\n        a\n        + 2 * b.detach()\n        + c\n    )": "2 * b.detach()",
    "loss = a + torch.add(\n        b.detach(), 1\n    ) + c": "torch.add(",
    "loss = a + c\n    loss += b.detach() / 2": "b.detach() / 2",
    "loss = torch.add(a + c, b.detach().exp())": "b.detach().exp()",
    "loss = b.detach().exp().add(a + c)": "b.detach().exp()",
    "loss = torch.stack([a, b.detach().exp(), c]).sum()": "b.detach().exp()",
    "loss = sum([a, c, 2 * b.detach()])": "2 * b.detach()",
    "loss = 2 * b.item() + a + c": "2 * b.item()",
    "number = b.item()\n    loss = a + c + 2 * number": "2 * number",
    "parts = [a, b.detach(), c]\n    loss = sum(parts)": "sum(parts)",
    "parts = [a, b.detach()]\n    loss = torch.stack([*parts, c]).sum()": "torch.stack([*parts, c])",
}


def terms_of(program, folder):
    (path := folder / "train.py").write_text(program, encoding="utf-8")
    heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    optimizer = torch.optim.SGD(heads.parameters(), lr=0.01)
    with gradlint.watch() as report:
        runpy.run_path(
            str(path), {"torch": torch, "heads": heads, "optimizer": optimizer, "x": torch.ones(4)}
        )
    return report._trace.terms


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 knows no columns")
@pytest.mark.parametrize("source", DEAD_TERMS)
def test_a_dead_term_is_shown_by_its_own_text(source, tmp_path):
    terms = terms_of(PROGRAM.format(source), tmp_path)
    assert [term.span.excerpt for term in terms if term.cut] == [DEAD_TERMS[source]]


@pytest.mark.parametrize("draw", [terminal.full, html.render])
def test_a_term_that_may_be_a_constant_is_cut_only_beside_a_confirmed_finding(draw, tmp_path):
    """After one step, the tracer alone cannot tell whether the number changes."""
    terms = terms_of(PROGRAM.replace("range(2)", "range(1)").format("loss = a + c + b.item() ** 2"), tmp_path)
    (cut,) = (term.cut for term in terms if term.cut)
    for verdict in Verdict:
        finding = Finding("GL101", "detached-loss", Severity.WARNING, "", cut, verdict=verdict)
        assert ("cut at" in draw([finding], Trace(terms=terms))) == (verdict is Verdict.CONFIRMED)
