"""The options that choose a report's form and place, and writing it there."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from gradlint.core.finding import Finding, Severity
from gradlint.core.observation import Trace
from gradlint.report import json_format, terminal


@dataclass(frozen=True)
class Output:
    format: str
    file: Path | None
    least: Severity

    def write(self, findings: Sequence[Finding], trace: Trace | None = None) -> None:
        shown = [finding for finding in findings if finding.severity.rank <= self.least.rank or finding.fails]
        if self.format == "json":
            text = json_format.render(shown)
        else:
            text = {"full": terminal.full, "concise": terminal.concise}[self.format](shown, trace)
        if self.file is None:
            click.echo(text, color=False if os.environ.get("NO_COLOR") else None)
            return
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self.file.write_text(click.unstyle(text) + "\n", encoding="utf-8")
        except OSError as error:
            click.echo(text)  # the run behind it may have been costly
            raise click.UsageError(f"cannot write {self.file}: {error.strerror}") from error


def output_options(command: Callable[..., None]) -> Callable[..., None]:
    @click.option("--output-format", type=click.Choice(["full", "concise", "json"]), default="full")
    @click.option(
        "-o", "--output-file", type=click.Path(dir_okay=False, path_type=Path), help="Write the report here."
    )
    @click.option(
        "--min-severity",
        type=click.Choice(["warning", "possible", "note"]),
        default="note",
        help="Hide findings that are milder than this.",
    )
    @functools.wraps(command)
    def with_output(output_format: str, output_file: Path | None, min_severity: str, **others: Any) -> None:
        file = output_file and output_file.absolute()  # a traced program may change folder
        command(output=Output(output_format, file, Severity(min_severity)), **others)

    return with_output
