"""`gradlint check`: lint, then report, fix, or write the baseline."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from pathlib import Path

import click

from gradlint.cli.options import settings_options
from gradlint.cli.output import STATISTICS, Output, output_options
from gradlint.cli.progress import progress_bar
from gradlint.core.finding import Finding
from gradlint.core.survey import Survey
from gradlint.core.text import counted
from gradlint.lint.policy import Policy, nothing_checked
from gradlint.lint.request import Request
from gradlint.report import words
from gradlint.sources.configuration import Configuration

STDIN = Path("-")


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path, readable=False, allow_dash=True))
@click.option("--fix", is_flag=True, help="Make the safe fixes.")
@click.option("--diff", is_flag=True, help="Show the fixes, and change nothing.")
@click.option("--write-baseline", is_flag=True, help="Accept today's findings, so that only new ones fail.")
@click.option("--statistics", is_flag=True, help="Count the findings of each rule.")
@click.option("--exit-zero", is_flag=True, help="Exit with 0 even if there are findings.")
@click.option("--exit-non-zero-on-fix", is_flag=True, help="Exit with 1 if a file was changed.")
@click.option("--stdin-filename", type=click.Path(path_type=Path), help="Check standard input as this file.")
@click.option("-j", "--jobs", type=click.IntRange(min=1), metavar="N", help="Parse in up to N processes.")
@output_options
@settings_options
def check(
    paths: tuple[Path, ...],
    fix: bool,
    diff: bool,
    write_baseline: bool,
    statistics: bool,
    exit_zero: bool,
    exit_non_zero_on_fix: bool,
    stdin_filename: Path | None,
    jobs: int | None,
    output: Output,
    configuration: Configuration,
) -> None:
    """Lint scripts and notebooks, without importing or running them. `-` is standard input."""
    if statistics and output.format not in STATISTICS:
        raise click.UsageError(f"--statistics has no `{output.format}` form")
    request = replace(_request(paths, stdin_filename, configuration), jobs=jobs)
    if write_baseline:
        if fix or diff or request.overlay or request.settings().baseline is False:
            raise click.UsageError("--write-baseline needs files and a baseline, and makes no fixes")
        _write_baseline(request)
        return

    findings, remarks = _findings(request, output)
    has_failed = False
    if fix or diff:
        from gradlint.cli.fixing import FixRun

        fixing = FixRun(request, lambda edited: _findings(edited, output)[0])
        if diff:
            has_changes = fixing.show(findings)
            sys.exit(has_changes and not exit_zero)
        findings = fixing.make(findings)
        output = replace(output, to_stderr=bool(request.overlay))
        remarks += [f"Fixed {counted(fixing.count, 'finding')}."] if fixing.count else []
        has_failed = exit_non_zero_on_fix and bool(fixing.count)
    if output.format in ("full", "concise"):
        remarks += filter(None, [words.fix_hint(findings, request.settings().unsafe_fixes)])
    output.put(STATISTICS[output.format](findings) if statistics else output.render(findings), remarks)
    sys.exit((has_failed or any(finding.fails for finding in findings)) and not exit_zero)


def _request(paths: tuple[Path, ...], stdin_filename: Path | None, configuration: Configuration) -> Request:
    if not (stdin_filename or STDIN in paths):
        return Request(list(paths), configuration=configuration)
    if set(paths) - {STDIN, stdin_filename}:
        raise click.UsageError("standard input cannot be checked together with paths")
    name = Path(os.path.abspath(stdin_filename or STDIN))
    return Request([name], configuration=configuration, overlay={name: sys.stdin.buffer.read()})


def _survey(request: Request) -> Survey:
    from gradlint.lint.run import lint

    with progress_bar("finding files") as progress:
        survey = lint(request, progress)
    for note in nothing_checked(request, survey):
        click.echo(f"warning: {note.message}", err=True)
    return survey


def _findings(request: Request, output: Output) -> tuple[list[Finding], list[str]]:
    """What is to be shown, and remarks on what is not."""
    policy = Policy(request)
    policy.prepare()
    survey = _survey(request)
    findings = policy.sift(survey.findings, survey.files)
    # An editor or a hook names files blindly, and an excluded one is to get no mark.
    if output.format in ("full", "concise", "html") or not request.settings().force_exclude:
        findings += nothing_checked(request, survey)
    hidden = f"The baseline hides {counted(policy.known, 'finding')}; `--no-baseline` shows all."
    return findings, [hidden] if policy.known else []


def _write_baseline(request: Request) -> None:
    survey = _survey(request)
    for path, count in Policy(request).record(survey.findings, survey.files).items():
        click.echo(f"{words.shown(os.path.relpath(path))} now holds {counted(count, 'finding')}.")
