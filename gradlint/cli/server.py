"""`gradlint server`."""

from __future__ import annotations

from importlib.util import find_spec

import click

from gradlint.cli.options import settings_options
from gradlint.sources.configuration import Configuration


@click.command()
@settings_options
def server(configuration: Configuration) -> None:
    """Serve an editor, by the Language Server Protocol on standard input and output."""
    if not find_spec("pygls"):
        raise click.UsageError("`gradlint server` needs pygls: install gradlint with the extra `server`")
    from gradlint.server.protocol import serve

    serve(configuration)
