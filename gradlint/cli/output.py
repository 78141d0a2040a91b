"""The options that choose a report's form and place, and writing it there."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from gradlint.core.finding import Finding, Severity
from gradlint.core.observation import Trace
from gradlint.report import github, html, json_format, sarif, terminal

FORMATS: dict[str, Callable[[Sequence[Finding], Trace | None], str]] = {
    "full": terminal.full,
    "concise": terminal.concise,
    "json": lambda findings, _: json_format.render(findings),
    "html": html.page,
    "github": lambda findings, _: github.render(findings),
    "sarif": lambda findings, _: sarif.render(findings),
}


@dataclass(frozen=True)
class Output:
    format: str
    file: Path | None
    least: Severity

    def write(self, findings: Sequence[Finding], trace: Trace | None = None) -> None:
        shown = [finding for finding in findings if finding.severity.rank <= self.least.rank or finding.fails]
        text = FORMATS[self.format](shown, trace)
        if self.file is None:
            _print(text)
            return
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self.file.write_text(click.unstyle(text) + "\n", encoding="utf-8")
        except OSError as error:
            _print(text)  # the run behind it may have been costly
            raise click.UsageError(f"cannot write {self.file}: {error.strerror}") from error


def _print(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # it may lack the picture's glyphs
    printable = text.encode(encoding, "replace").decode(encoding)
    click.echo(printable, color=False if os.environ.get("NO_COLOR") else None)


def output_options(command: Callable[..., None]) -> Callable[..., None]:
    @click.option("--output-format", type=click.Choice(list(FORMATS)), default="full")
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
