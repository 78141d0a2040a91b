"""A finding, and the places it points at."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

KERNEL = "<kernel>"  # the file name of cells in a live kernel
MOST_RELATED = 4


class Severity(str, Enum):
    ERROR = "error"
    WARNING = "warning"
    POSSIBLE = "possible"
    NOTE = "note"

    @property
    def rank(self) -> int:
        """0 for the gravest."""
        return list(Severity).index(self)


class Verdict(str, Enum):
    SUSPECTED = "suspected"
    CONFIRMED = "confirmed"
    REFUTED = "refuted"
    INCONCLUSIVE = "inconclusive"
    NOT_RUN = "not-run"


@dataclass(frozen=True)
class Span:
    """A stretch of source. Rows and columns count from 1, within the cell; the end is exclusive."""

    filename: str
    cell: int | None = None
    row: int = 1
    column: int = 1
    end_row: int = 1
    end_column: int = 1
    line: str = field(default="", compare=False)  # the text of the first row

    @classmethod
    def of_line(cls, filename: str, cell: int | None, row: int, line: str) -> Span:
        indent = len(line) - len(line.lstrip())
        return cls(filename, cell, row, indent + 1, row, max(len(line.rstrip()), indent) + 1, line)

    @property
    def excerpt(self) -> str:
        """The part of the first row that the span covers."""
        end = self.end_column - 1 if self.end_row == self.row else None
        return self.line[self.column - 1 : end].rstrip()

    @property
    def order(self) -> tuple[str, int, int, int]:
        return self.filename, self.cell or 0, self.row, self.column

    def shares_a_row(self, other: Span) -> bool:
        same_text = (self.filename, self.cell) == (other.filename, other.cell)
        return same_text and self.row <= other.end_row and other.row <= self.end_row

    def span(self) -> Span:
        return self


@dataclass(frozen=True)
class Related:
    span: Span
    message: str


@dataclass(frozen=True)
class Edit:
    span: Span
    content: str  # what takes the span's place


@dataclass(frozen=True)
class Fix:
    message: str
    is_safe: bool  # it changes no gradient
    edits: tuple[Edit, ...]


@dataclass(frozen=True)
class Finding:
    code: str
    name: str
    severity: Severity
    message: str
    span: Span
    label: str = ""  # shown under the span
    help: str = ""
    related: tuple[Related, ...] = ()
    verdict: Verdict = Verdict.SUSPECTED
    evidence: str | None = None
    fix: Fix | None = None
    ranks: tuple[int, ...] = ()  # on which it was seen, in a run of several

    @property
    def spans(self) -> tuple[Span, ...]:
        return self.span, *(place.span for place in self.related)

    @property
    def fails(self) -> bool:
        """Whether this finding makes the run exit with status 1."""
        return self.severity.rank <= Severity.WARNING.rank and self.verdict is not Verdict.REFUTED


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (finding.span.order, finding.code))
