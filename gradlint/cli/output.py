"""The options that choose a report's form and place, and writing it there."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from gradlint.core.finding import Finding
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
SUFFIXES = {".html": "html", ".htm": "html", ".sarif": "sarif", ".sarif.json": "sarif", ".json": "json"}
STATISTICS = {"full": terminal.statistics, "concise": terminal.statistics, "json": json_format.statistics}


@dataclass(frozen=True)
class Output:
    format: str
    file: Path | None
    to_stderr: bool = False  # standard output carries a fixed file

    def write(self, findings: Sequence[Finding], trace: Trace | None = None) -> None:
        self.put(self.render(findings, trace))

    def of_rank(self, rank: int) -> Output:
        file = self.file
        return replace(self, file=file.with_stem(f"{file.stem}.rank{rank}")) if file and rank else self

    def draft(self, findings: Sequence[Finding], trace: Trace) -> None:
        """What is left if the process is killed. A pipe cannot be written twice, and the last write will tell
        of any trouble."""
        with suppress(OSError):
            if self.file and not self.file.is_symlink() and (self.file.is_file() or not self.file.exists()):
                _save(self.file, self.render(findings, trace))

    def render(self, findings: Sequence[Finding], trace: Trace | None = None) -> str:
        return FORMATS[self.format](findings, trace)

    def put(self, text: str, remarks: Sequence[str] = ()) -> None:
        """Remarks close a report for people, and stay out of one for programs."""
        if self.format in ("full", "concise"):
            text = "\n".join([text, *remarks])
        else:
            _print("\n".join(remarks), to_stderr=True)
        if self.file is None:
            _print(text, self.to_stderr)
            return
        try:
            _save(self.file, text)
        except OSError as error:
            _print(text, self.to_stderr)  # the run behind it may have been costly
            raise click.UsageError(f"cannot write {self.file}: {error.strerror}") from error


def rank_of(report: Path) -> int:
    """The rank that wrote it, by the name that `Output.of_rank` gives."""
    found = re.search(r"\.rank(\d{1,6})$", report.stem)
    return int(found[1]) if found else 0


def _save(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(click.unstyle(text) + "\n", encoding="utf-8")


def _print(text: str, to_stderr: bool) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # it may lack the picture's glyphs
    printable = text.encode(encoding, "replace").decode(encoding)
    click.echo(printable, nl=bool(text), color=False if os.environ.get("NO_COLOR") else None, err=to_stderr)


def _format_of(file: Path | None) -> str:
    name = file.name.lower() if file else ""
    return next((form for suffix, form in SUFFIXES.items() if name.endswith(suffix)), "full")


def output_options(command: Callable[..., None]) -> Callable[..., None]:
    @click.option(
        "--output-format",
        type=click.Choice(list(FORMATS)),
        envvar="GRADLINT_OUTPUT_FORMAT",
        help="By default what the suffix of the output file says, or else `full`.",
    )
    @click.option(
        "-o", "--output-file", type=click.Path(dir_okay=False, path_type=Path), help="Write the report here."
    )
    @functools.wraps(command)
    def with_output(output_format: str | None, output_file: Path | None, **others: Any) -> None:
        file = output_file and output_file.absolute()  # a traced program may change folder
        command(output=Output(output_format or _format_of(file), file), **others)

    return with_output
