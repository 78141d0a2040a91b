"""Showing an answer below a cell, as HTML and as plain text."""

from __future__ import annotations

from collections.abc import Sequence

from click import unstyle
from IPython.display import display

from gradlint.core.finding import Finding
from gradlint.core.observation import ModelState, Trace
from gradlint.report import html, terminal, words


def show(
    findings: Sequence[Finding], trace: Trace | None, remarks: Sequence[str] = (), notices: Sequence[str] = ()
) -> None:
    trace = trace or Trace()  # the linter alone gives a kernel no all-clear
    text = "\n".join([terminal.full(findings, trace), *remarks])
    _display("\n\n".join([*notices, text]), html.render(findings, trace, remarks, notices))


def show_state(state: ModelState) -> None:
    notes = words.state_notes(state)
    _display(terminal.state(state.parameters, notes), html.state(state.parameters, notes))


def _display(text: str, page: str) -> None:
    display({"text/plain": unstyle(text), "text/html": page}, raw=True)
