"""`gradlint run`: lint a program, run it under the tracer, and report."""

from __future__ import annotations

import os
import signal
from types import FrameType
from typing import TYPE_CHECKING

import click

from gradlint.cli.output import Output
from gradlint.cli.program import Program
from gradlint.cli.ranks import Rank
from gradlint.core.finding import Span
from gradlint.core.observation import Trace
from gradlint.core.survey import Survey
from gradlint.lint import isolated
from gradlint.lint.policy import Policy
from gradlint.lint.request import Request
from gradlint.sources.configuration import Configuration
from gradlint.trace import require_torch
from gradlint.trace.startup import Stop, after_torch_is_imported, noting_faults

if TYPE_CHECKING:
    from gradlint.trace.tracer import Tracer


class Terminated(BaseException):
    """SIGTERM, as a scheduler or launcher sends it."""


def trace(
    program: Program, lint: bool, steps: int | None, output: Output, configuration: Configuration
) -> int:
    require_torch()
    request = Request([program.source] if program.source else [], {}, program.command(), configuration)
    policy = Policy(request)
    policy.prepare()
    rank, survey = Rank(output, policy), Survey()
    start = Span(os.path.abspath(program.source or program.name))
    tracers: list[Tracer] = []
    untraced = Trace(start=start)

    @noting_faults(untraced.gaps)
    def begin() -> None:
        from gradlint.trace.tracer import Tracer

        tracers.append(Tracer(survey.findings, stop_after=steps, find_cell=program.find_cell, start=start))
        tracers[0].start()

    error: BaseException | None = None
    signal.signal(signal.SIGTERM, _terminate)
    try:
        if lint and program.source and not rank.number:
            survey = _lint(request)
            rank.share(survey)
        with after_torch_is_imported(begin):
            program.run()
    except BaseException as raised:
        error = raised
    # When one rank exits, the launcher terminates the others, which have reports to write too.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for tracer in tracers:
        tracer.stop(error)
    failed = _show_ending(program, error)
    status = rank.conclude(tracers[0].trace if tracers else untraced, failed)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return status


def _lint(request: Request) -> Survey:
    try:
        return isolated.lint(request)
    except isolated.LinterFailed as error:
        click.echo(f"gradlint: tracing without the linter, because {error}", err=True)
        return Survey()


def _terminate(number: int, frame: FrameType | None) -> None:
    raise Terminated


def _show_ending(program: Program, error: BaseException | None) -> bool:
    """Say how the program ended, as Python would, and whether that is a failure."""
    if error is None:
        return False
    if isinstance(error, Stop | Terminated):
        click.echo(f"gradlint: stopped {error if isinstance(error, Stop) else 'by SIGTERM'}", err=True)
        return isinstance(error, Terminated)
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int | None):
            click.echo(error.code, err=True)
        return bool(error.code)
    program.show_traceback(error)
    return True
