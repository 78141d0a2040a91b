"""The subcommands, and how their failures end."""

from __future__ import annotations

import sys

import click

from gradlint.cli.check import check
from gradlint.cli.merge import merge
from gradlint.cli.options import settings_options
from gradlint.cli.output import Output, output_options
from gradlint.cli.server import server
from gradlint.cli.status import INTERRUPTED
from gradlint.core import catalog, selection
from gradlint.core.data import BadFile
from gradlint.core.text import suggestion
from gradlint.report import terminal, words
from gradlint.sources.configuration import Configuration


class CommandFailure(click.ClickException):
    exit_code = 2


class CheckByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args[1:2] == ["run"] and args[0].startswith(("--local_rank=", "--local-rank=")):
            args = [*args[1:], args[0]]  # `deepspeed --module gradlint run` means it for the program
        is_explicit = args and args[0] in (*self.commands, "-h", "--help", "--version")
        return super().parse_args(ctx, args if is_explicit else ["check", *args])

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except BadFile as error:
            raise CommandFailure(words.shown(str(error))) from error
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)


@click.group(cls=CheckByDefault, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gradlint-torch")
def command() -> None:
    """Find why a gradient does not reach what you mean to train.

    `gradlint PATH...` is short for `gradlint check PATH...`.
    """


command.add_command(check)
command.add_command(merge)
command.add_command(server)


@command.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as for `python -m`.")
@click.option("--no-lint", is_flag=True, help="Trace only.")
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop after N optimizer steps.")
@output_options
@settings_options
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    program: str,
    args: tuple[str, ...],
    is_module: bool,
    no_lint: bool,
    steps: int | None,
    output: Output,
    configuration: Configuration,
) -> None:
    """Lint PROGRAM, a script or a notebook, then really run it under the tracer."""
    from gradlint.cli.program import CannotRun, Program
    from gradlint.cli.run import trace
    from gradlint.trace import TorchMissing

    try:
        sys.exit(trace(Program(program, args, is_module), not no_lint, steps, output, configuration))
    except (CannotRun, TorchMissing) as error:
        raise CommandFailure(str(error)) from error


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
        nearest = suggestion(code, [*selection.names(), *selection.names().values()])
        raise CommandFailure(f"there is no rule {code!r}{nearest or '; `gradlint rules` lists them'}")
    click.echo(terminal.rule_page(matching[0]))
