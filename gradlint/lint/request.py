"""What the linter is asked to check."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Request:
    paths: list[Path] = field(default_factory=list)
    cells: dict[int, str] = field(default_factory=dict)  # a live kernel's cells, in the order to run them
    # For a program about to be traced, whose imported modules are checked with it:
    command: list[str] | None = None  # its arguments, and what its launcher has exported as such
