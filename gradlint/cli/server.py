"""`gradlint server`."""

from __future__ import annotations

import sys
from importlib.util import find_spec

import click

from gradlint.cli.options import settings_options
from gradlint.core.settings import Settings
from gradlint.sources.configuration import Configuration


@click.command()
@settings_options
def server(configuration: Configuration) -> None:
    """Serve an editor, by the Language Server Protocol on standard input and output."""
    if not find_spec("pygls"):
        raise click.UsageError("`gradlint server` needs pygls: install gradlint with the extra `server`")
    from gradlint.server.protocol import serve

    Settings(configuration.folder).updated(configuration.flags, configuration.folder)  # a mistake shows now
    if sys.stdin.isatty() or not serve(configuration):
        raise click.UsageError(
            "an editor starts this command; `gradlint check server` lints a folder of that name"
        )
