"""`gradlint run`: lint a program, run it under the tracer, and report."""

from __future__ import annotations

import os
import signal
from contextlib import nullcontext

import click

from gradlint.cli.children import Children
from gradlint.cli.job import Job, Tracing
from gradlint.cli.output import Output
from gradlint.cli.program import Program
from gradlint.cli.progress import progress_bar, progress_lines
from gradlint.cli.ranks import Rank
from gradlint.core.finding import Span
from gradlint.core.observation import Trace
from gradlint.core.survey import Survey
from gradlint.core.text import counted
from gradlint.lint import isolated
from gradlint.lint.request import Request
from gradlint.report import words
from gradlint.sources.configuration import Configuration
from gradlint.trace import require_torch


def trace(
    program: Program, lint: bool, steps: int | None, output: Output, configuration: Configuration
) -> int:
    require_torch()
    request = Request([program.source] if program.source else [], {}, program.command(), configuration)
    job = Job(request, output, steps, Span(os.path.abspath(program.source or program.name)))
    rank = Rank.launched(job)
    tracing = Tracing(job, program.find_cell, rank.tell_progress)

    def work() -> None:
        if lint and program.source and not rank.number:
            rank.share(survey := _lint(request))
            tracing.suspected = survey.findings
        tracing.begin()
        if rank.number is None:
            Children(program, rank, tracing).watch()
        with nullcontext() if rank.number else progress_lines(lambda: _state(tracing.trace)):
            program.run()

    failed = program.show_ending(tracing.around(work))
    if (
        tracing.trace.ran_eagerly
        and not rank.number
        and (output.file or output.format not in ("full", "concise"))
    ):
        click.echo(f"gradlint: {words.EAGER}", err=True)
    status = rank.conclude(tracing.trace, failed)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return status


def _state(trace: Trace) -> str:
    if not trace.backward_passes:
        return "tracing, no backward pass in this process yet"
    passes, steps = counted(trace.backward_passes, "backward pass"), counted(trace.steps, "optimizer step")
    return f"traced {passes} and {steps}"


def _lint(request: Request) -> Survey:
    try:
        with progress_bar("linting"):
            return isolated.lint(request)
    except isolated.LinterFailed as error:
        click.echo(f"gradlint: tracing without the linter, because {error}", err=True)
        return Survey()
