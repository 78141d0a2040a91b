"""A source line for a terminal, and the carets that go under its span."""

from __future__ import annotations

import unicodedata

from gradlint.core.finding import Span
from gradlint.report.words import shown

TAB = " " * 4
MOST_WHOLE = 160  # characters; a longer line is clipped round its span
MOST_CONTEXT = 30
MOST_MARKED = 60
JOINING_JAMO = range(0x1160, 0x1200)  # the vowels and finals of decomposed Hangul


def with_carets(span: Span) -> tuple[str, str]:
    start, marked = span.column - 1, span.excerpt
    before, after = span.line[:start], span.line[start + len(marked) :]
    beyond_the_end = min(start - len(before), MOST_CONTEXT)
    if len(span.line) > MOST_WHOLE:
        before = before if len(before) <= MOST_CONTEXT else f"…{before[-MOST_CONTEXT:]}"
        after = after if len(after) <= MOST_CONTEXT else f"{after[:MOST_CONTEXT]}…"
        marked = shown(marked, MOST_MARKED)
    before, marked, after = (shown(part.replace("\t", TAB)) for part in (before, marked, after))
    return before + marked + after, " " * (width(before) + beyond_the_end) + "^" * max(width(marked), 1)


def width(text: str) -> int:
    """How many of a terminal's columns the text takes."""
    return sum(
        2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
        for character in text
        if unicodedata.category(character) not in ("Mn", "Me", "Cf") and ord(character) not in JOINING_JAMO
    )
