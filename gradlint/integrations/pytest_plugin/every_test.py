"""`pytest --gradlint`: each test is traced, and one that trains fails on a confirmed fault."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any
from unittest import TestCase

import pytest
from click import unstyle

from gradlint import api
from gradlint.core.data import BadFile
from gradlint.core.observation import Trace
from gradlint.core.text import counted
from gradlint.lint.policy import Policy
from gradlint.report import terminal
from gradlint.trace import TorchMissing, require_torch
from gradlint.trace.lines.stacks import drop_our_frames
from gradlint.trace.startup import AfterImport, Stop

if TYPE_CHECKING:
    from gradlint.trace.tracer import Tracer

OUTCOME = pytest.StashKey[str]()
WHOLE, PART = "whole", "part"  # how much of a test was traced
EXPECT_ERRORS = (type(pytest.raises(Exception)), type(TestCase().assertRaises(Exception)))


class EveryTest:
    def __init__(self, config: pytest.Config) -> None:
        self._policy_of = cache(api.policy_of)
        self._outcomes: Counter[str | None] = Counter()
        try:
            require_torch()
            self._policy_of(config.rootpath)
        except (TorchMissing, BadFile) as error:
            raise pytest.UsageError(f"--gradlint: {error}") from None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if item.get_closest_marker("no_gradlint"):
            return (yield)
        test = TracedTest(self._policy_of(item.path.parent))
        try:
            with test.tracing():
                yield
        finally:
            if test.faults and not test.is_at_fault:  # pytest shows it if the test fails by itself
                item.add_report_section("call", "gradlint", test.faults)
        if test.is_judged:
            item.stash[OUTCOME] = PART if test.has_gaps else WHOLE
        if test.is_at_fault:
            pytest.fail(test.faults, pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """xdist hands a report's attributes on to the process that writes the summary."""
        report = yield
        if report.when == "call":
            report.gradlint = item.stash.get(OUTCOME, None)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._outcomes[getattr(report, "gradlint", None)] += 1

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        whole, part = self._outcomes[WHOLE], self._outcomes[PART]
        doubt = f", {part} of them only in part" if part else ""
        terminalreporter.write_line(f"gradlint judged the training in {counted(whole + part, 'test')}{doubt}")


class TracedTest:
    """One test's call. A block that the test watches by itself is left to it, which splits the trace."""

    def __init__(self, policy: Policy) -> None:
        self.has_gaps = False
        self._policy, self._thread = policy, threading.get_ident()
        self._tracer: Tracer | None = None
        self._reports: list[str] = []
        self._waiting = AfterImport("torch", self._start)
        self._has_trained = self._has_raised = self._has_fault = False

    @property
    def faults(self) -> str:
        return "\n\n".join(self._reports)

    @property
    def is_judged(self) -> bool:
        return self._has_trained and not self._has_raised

    @property
    def is_at_fault(self) -> bool:
        return self.is_judged and self._has_fault

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            patches = stack.enter_context(pytest.MonkeyPatch.context())
            patches.setattr(api, "around_watches", [self._standing_back])
            for kind in EXPECT_ERRORS:
                patches.setattr(kind, "__exit__", self._noting_errors(kind.__exit__))
            self._waiting.start()
            try:
                yield
            except BaseException as error:
                self._has_raised = True
                self._stop(error)
                drop_our_frames(error)
                raise
            self._stop(None)

    def _noting_errors(self, leave: Any) -> Any:
        def noting(context: object, kind: type | None, *error: object) -> Any:
            __tracebackhide__ = True
            self._has_raised |= bool(kind and self._tracer and self._tracer.trace.backward_passes)
            return leave(context, kind, *error)

        return noting

    @contextmanager
    def _standing_back(self) -> Iterator[None]:
        if threading.get_ident() != self._thread:
            yield
            return
        self._stop(Stop())
        api.around_watches.append(nullcontext)
        try:
            yield
        finally:
            api.around_watches.pop()
            self._waiting.start()

    def _start(self, torch: ModuleType) -> None:
        from gradlint.trace.hooks.patches import wrap
        from gradlint.trace.tracer import Tracer

        self._tracer = Tracer()
        self._tracer.start()
        wrap(self._tracer.run.cheap, torch.autograd, "backward", self._backward)

    def _backward(self, backward: Any, /, *args: Any, **kwargs: Any) -> None:
        """A test that passes although this raises has caught the error."""
        __tracebackhide__ = True
        try:
            backward(*args, **kwargs)
        except Exception:
            self._has_raised = True
            raise

    def _stop(self, error: BaseException | None) -> None:
        self._waiting.stop()
        tracer, self._tracer = self._tracer, None
        if not tracer:
            return
        run, trace = tracer.run, tracer.trace
        # Most tests do not train, and need not wait for a conclusion.
        run.is_observing &= bool(trace.backward_passes or trace.steps or isinstance(error, Exception))
        # Asked first, since the conclusion also finds the optimizers that other tests have left.
        updates = bool(run.ledger.optimizer_records) or any(each.by_hand for each in run.ledger.entries)
        tracer.stop(error)
        self._note(trace, trains=bool(trace.backward_passes and updates))

    def _note(self, trace: Trace, trains: bool) -> None:
        findings = api.findings_of(trace, self._policy)
        faults = [each for each in findings if each.fails]
        trains = trains or any(
            each.code == "GL508" for each in faults
        )  # the backward pass is what is missing
        self._has_trained |= trains
        self._has_fault |= trains and bool(faults)
        self.has_gaps |= trains and bool(trace.gaps or not trace.has_verdict)
        if faults:
            self._reports.append(unstyle(terminal.full(findings, trace)))
