"""The `gradlint` command."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from gradlint.cli.output import Output, output_options
from gradlint.core import catalog
from gradlint.lint.request import Request
from gradlint.report import terminal


class Failure(click.ClickException):
    exit_code = 2


class CheckByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args[1:2] == ["run"] and args[0].startswith(("--local_rank=", "--local-rank=")):
            args = [*args[1:], args[0]]  # `deepspeed --module gradlint run` means it for the program
        is_explicit = args and args[0] in (*self.commands, "-h", "--help", "--version")
        return super().parse_args(ctx, args if is_explicit else ["check", *args])


@click.group(cls=CheckByDefault, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gradlint-torch")
def command() -> None:
    """Find why a gradient does not reach what you mean to train.

    `gradlint PATH...` is short for `gradlint check PATH...`.
    """


@command.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path, readable=False))
@output_options
def check(paths: tuple[Path, ...], output: Output) -> None:
    """Lint scripts and notebooks, without importing or running them."""
    from gradlint.lint.run import lint

    survey = lint(Request(list(paths) or [Path()]))
    if not (survey.files or survey.findings):
        click.echo("warning: no scripts or notebooks found under the given paths", err=True)
    output.write(survey.findings)
    sys.exit(any(finding.fails for finding in survey.findings))


@command.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as for `python -m`.")
@click.option("--no-lint", is_flag=True, help="Trace only.")
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop after N optimizer steps.")
@output_options
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    program: str, args: tuple[str, ...], is_module: bool, no_lint: bool, steps: int | None, output: Output
) -> None:
    """Lint PROGRAM, a script or a notebook, then really run it under the tracer."""
    from gradlint.cli.program import CannotRun, Program
    from gradlint.cli.run import trace
    from gradlint.trace import TorchMissing

    try:
        sys.exit(trace(Program(program, args, is_module), not no_lint, steps, output))
    except (CannotRun, TorchMissing) as error:
        raise Failure(str(error)) from error


@command.command()
def rules() -> None:
    """List the rules."""
    click.echo(terminal.rule_list(list(catalog.rules().values())))


@command.command()
@click.argument("code")
def explain(code: str) -> None:
    """Show what a rule finds, why it hurts, and how to fix it."""
    matching = [rule for rule in catalog.rules().values() if code.lower() in (rule.code.lower(), rule.name)]
    if not matching:
        raise Failure(f"there is no rule {code!r}; `gradlint rules` lists them")
    click.echo(terminal.rule_page(matching[0]))


def main() -> None:
    try:
        command(prog_name="gradlint")
    except Exception:  # Python's own status for this is 1, which here means findings
        sys.excepthook(*sys.exc_info())
        click.echo("error: gradlint itself failed; this is a bug in gradlint", err=True)
        sys.exit(2)
