"""`assert_trains`: a block trains these parameters and no others."""

from __future__ import annotations

from typing import Any

import pytest
from click import unstyle
from torch.nn import Module, Parameter

from gradlint import api
from gradlint.integrations.pytest_plugin.outcome import Outcome, Snapshot
from gradlint.integrations.pytest_plugin.parts import chosen, flattened
from gradlint.report import terminal
from gradlint.trace.hooks import tree


class Expectation:
    def __init__(
        self, test: pytest.Item, model: Module, /, *parts: object, but: object = (), step: bool = True
    ) -> None:
        """With no parts, the whole model is to train. Without `step`, a gradient is enough."""
        __tracebackhide__ = True
        if not isinstance(model, Module):
            raise TypeError(f"`assert_trains` takes the model first, and got a `{type(model).__name__}`")
        self._test, self._model, self._needs_step = test, model, step
        self._parts, self._exceptions = flattened(parts or model), flattened(but)
        if not self._parts:
            raise ValueError("`assert_trains` was given an empty list of parts")
        self.was_entered = False

    def __enter__(self) -> api.Report:
        self.was_entered, self._before = True, Snapshot(list(self._named().values()))
        self._watching = api.watching(api.policy_of(self._test.path))
        self._report, self._tracer = self._watching.__enter__()
        return self._report

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Parts are looked up only now, since the block may have made them, as `configure_model` does."""
        __tracebackhide__ = True
        run, report = self._tracer.run, self._report
        if error is not None:
            self._watching.__exit__(kind, error, traceback)
            if any(each.fails for each in report.findings):
                self._test.add_report_section("call", "gradlint", str(report))
            return
        try:
            named, excepted = self._named(), chosen(self._model, self._exceptions)
            expected = chosen(self._model, self._parts) - excepted
            # That the others get no gradient is meant, and needs no cause.
            run.log.explained.update(run.ledger.entry(p) for p in named.values() if id(p) not in expected)
        finally:
            self._watching.__exit__(None, None, None)
        if failure := _verdict(Outcome(run, named, self._before, self._needs_step), expected, report):
            raise AssertionError(failure)

    def _named(self) -> dict[str, Parameter]:
        """The model's parameters, and those of the parts that lie outside it."""
        found = {id(each): (name, each) for name, each in tree.named_parameters(self._model)}
        for number, part in enumerate(self._parts, 1):
            label = f"{type(part).__name__}#{number}"
            pairs = [(label, part)] if isinstance(part, Parameter) else []
            for name, each in tree.named_parameters(part, label) if isinstance(part, Module) else pairs:
                found.setdefault(id(each), (name, each))
        return dict(found.values())


def _verdict(outcome: Outcome, expected: set[int], report: api.Report) -> str:
    trace = outcome.run.trace
    if not trace.is_judged:
        return f"no backward pass was traced in the block\n\n{report}"
    complaints = outcome.complaints(expected)
    # The test has said which parameters are meant to stay out of the optimizer.
    faults = [each for each in report.findings if each.fails and (complaints or each.code != "GL302")]
    if not (complaints or faults):
        return ""
    shown = [each for each in report.findings if each in faults or not each.fails]
    blocks = [terminal.without_picture(shown, trace)] if shown else []
    return unstyle("\n\n".join([*complaints, *blocks, terminal.state(outcome.states)]))
