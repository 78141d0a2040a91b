"""`gradlint merge`: the reports that the ranks of several machines wrote, as one."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from gradlint.cli.output import Output, output_options, rank_of
from gradlint.cli.progress import progress_bar
from gradlint.confirm.ranks import merged_reports
from gradlint.core.finding import Finding, Span
from gradlint.report import json_reader, words


@click.command()
@output_options
@click.argument(
    "reports", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
def merge(reports: tuple[Path, ...], output: Output) -> None:
    """Join the JSON reports of a run's ranks, such as `report.json report.rank*.json`."""
    with progress_bar("merging") as progress:
        read = []
        for each in reports:
            read.append((rank_of(each), _read(each)))
            progress("merging", len(read), len(reports))
        findings = merged_reports(read, Span(str(reports[0].absolute())))
    output.write(findings)
    sys.exit(any(finding.fails for finding in findings))


def _read(report: Path) -> list[Finding]:
    try:
        return json_reader.read(report.read_bytes())
    except (OSError, ValueError) as error:
        raise click.UsageError(
            words.shown(f"{report} is not a JSON report of gradlint's: {error}")
        ) from error
