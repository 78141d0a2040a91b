"""Finds why a gradient does not reach what you mean to train, and which line is to blame.

Importing this package imports neither torch nor libcst.

PYTEST_DONT_REWRITE, or pytest would warn whenever this is imported before it loads the plugin.
"""

from __future__ import annotations

TYPE_CHECKING = False  # the command and each of its workers start here, and need not wait for `typing`
if TYPE_CHECKING:
    from typing import Any

    from gradlint.api import Report, TrainingStopped, check, watch
    from gradlint.core.finding import Finding, Severity, Span, Verdict

__all__ = ["Finding", "Report", "Severity", "Span", "TrainingStopped", "Verdict", "check", "watch"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'gradlint' has no attribute {name!r}")
    from gradlint import api
    from gradlint.core import finding

    return getattr(api if name in ("Report", "TrainingStopped", "check", "watch") else finding, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: Any) -> None:
    from gradlint.jupyter.magic import load

    load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from gradlint.jupyter.magic import unload

    unload(shell)
