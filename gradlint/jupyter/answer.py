"""Showing an answer below a cell, as HTML and as plain text."""

from __future__ import annotations

from collections.abc import Sequence

from click import unstyle
from IPython.display import display

from gradlint.core.finding import Finding
from gradlint.core.observation import ParameterState, Trace
from gradlint.report import html, terminal


def show(findings: Sequence[Finding], trace: Trace | None, remarks: Sequence[str] = ()) -> None:
    trace = trace or Trace()  # the linter alone gives a kernel no all-clear
    _display("\n".join([terminal.full(findings, trace), *remarks]), html.render(findings, trace, remarks))


def show_state(parameters: Sequence[ParameterState]) -> None:
    _display(terminal.state(parameters), html.state(parameters))


def _display(text: str, page: str) -> None:
    display({"text/plain": unstyle(text), "text/html": page}, raw=True)
