"""Comments that switch findings off: `# gradlint: ignore[GL201]`, and also `# noqa: GL201`."""

from __future__ import annotations

import io
import re
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from gradlint.core import selection
from gradlint.core.finding import Span
from gradlint.core.text import suggestion
from gradlint.sources.documents import Chunk

MENTION = re.compile(r"#\s*(?:noqa|gradlint\s*:)", re.IGNORECASE)
CODES = r"(?:[a-z]+\d+\b[,\s]*)+"
NOQA = re.compile(rf"#\s*noqa\b[:\s]*({CODES})?", re.IGNORECASE)
OWN = re.compile(
    rf"#\s*gradlint\s*:\s*([\w-]*)\s*(?:\[([^\]#]*)\]?|[:=(]?\s*({CODES})|([:=(]))?", re.IGNORECASE
)
VERBS = ("ignore", "file-ignore", "noqa")
LAYOUT = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


@dataclass(eq=False)
class Suppression:
    span: Span  # of the comment
    rows: range | None  # in the comment's cell; None for the whole file
    prefixes: dict[str, str]  # by the selector as it is written
    is_for_us: bool = True  # a bare noqa is mostly meant for another tool
    mistakes: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)

    def covers(self, code: str, place: Span, is_cause: bool) -> bool:
        """Whether it switches this finding off. It remembers which of its selectors did."""
        is_here = self.rows is None or (place.cell == self.span.cell and place.row in self.rows)
        if not (is_here and (self.is_for_us or is_cause)):
            return False
        matching = {written for written, prefix in self.prefixes.items() if code.startswith(prefix)}
        self.used |= matching
        return bool(matching)


@dataclass(frozen=True)
class Comment:
    row: int
    column: int  # from 0
    rows: range  # the statement that it is in, or else the next
    is_alone: bool


def read(chunk: Chunk) -> Iterator[Suppression]:
    if not MENTION.search(chunk.text):
        return
    lines = chunk.text.split("\n")
    for comment in _comments(lines, chunk.python.split("\n")):
        line, row = lines[comment.row - 1], comment.row
        for found in (*NOQA.finditer(line, comment.column), *OWN.finditer(line, comment.column)):
            end = found.start() + len(found[0].rstrip(", \t"))
            span = Span(chunk.filename, chunk.cell, row, found.start() + 1, row, end + 1, line)
            yield (_noqa if found.re is NOQA else _own)(found, span, comment)


def _noqa(found: re.Match[str], span: Span, comment: Comment) -> Suppression:
    own_row = range(span.row, span.row + 1)
    if found[1] is None:
        return Suppression(span, own_row, {} if ":" in found[0] else {"": ""}, is_for_us=False)
    ours = [code for code in _split(found[1]) if code[:2].upper() == "GL"]
    return _naming(ours, span, own_row if comment.is_alone else comment.rows)


def _own(found: re.Match[str], span: Span, comment: Comment) -> Suppression:
    verb, listed = found[1].lower(), next((each for each in found.groups()[1:] if each is not None), None)
    if verb not in VERBS:
        hint = suggestion(verb, VERBS) or "; write `ignore[CODE]` or `file-ignore[CODE]`"
        return Suppression(span, None, {}, mistakes=[f"`{verb}` is no directive{hint}"])
    rows = None if verb == "file-ignore" or (verb == "noqa" and comment.is_alone) else comment.rows
    if listed is None:
        return Suppression(span, rows, {"": ""})
    if not (selectors := _split(listed)):
        return Suppression(span, rows, {}, mistakes=["it names no rule"])
    return _naming(selectors, span, rows)


def _naming(selectors: list[str], span: Span, rows: range | None) -> Suppression:
    made = Suppression(span, rows, {})
    for selector in selectors:
        try:
            made.prefixes[selector] = selection.prefix_of(selector)
        except ValueError as mistake:
            made.mistakes.append(str(mistake))
    return made


def _split(listed: str) -> list[str]:
    return re.findall(r"[\w-]+", listed)


def _comments(lines: list[str], python: list[str]) -> Iterator[Comment]:
    """Where a row is not Python, as in a shell script or a magic, its first `#` starts a comment."""
    statements: dict[int, range] = {}
    comments: dict[int, str] = {}
    first = reached = 0
    with suppress(tokenize.TokenError, SyntaxError, ValueError, SystemError):
        for token in tokenize.generate_tokens(io.StringIO("\n".join(python)).readline):
            reached = token.end[0]
            if token.type == tokenize.COMMENT:
                comments[reached] = token.string.rstrip()
            elif token.type == tokenize.NEWLINE:
                rows, first = range(first or reached, reached + 1), 0
                statements |= dict.fromkeys(rows, rows)
            elif token.type not in LAYOUT:
                first = first or token.start[0]
    below = range(0)
    for row, line in reversed(list(enumerate(lines, 1))):
        rows = statements.get(row, range(row, row + 1))
        is_python = row < reached + (row in statements) and python[row - 1].strip() == line.strip()
        column = line.rfind(comments[row]) if row in comments else -1 if is_python else line.find("#")
        is_alone = line.lstrip()[:1] in ("", "#") and row not in statements
        below = below if is_alone else rows
        if column >= 0:
            yield Comment(row, column, below, is_alone)
