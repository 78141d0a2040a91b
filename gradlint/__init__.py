"""Finds why a gradient does not reach what you mean to train, and which line is to blame.

Importing this package imports neither torch nor libcst.
"""

from typing import Any

from gradlint.api import Report, check, watch
from gradlint.core.finding import Finding, Severity, Span, Verdict

__all__ = ["Finding", "Report", "Severity", "Span", "Verdict", "check", "watch"]


def load_ipython_extension(shell: Any) -> None:
    from gradlint.jupyter.magic import load

    load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from gradlint.jupyter.magic import unload

    unload(shell)
