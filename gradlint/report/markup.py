"""Users' text as HTML that stays text."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from html import escape

from gradlint.core.finding import Span
from gradlint.report import words

FAULTY = "text-decoration:underline;text-decoration:underline wavy"  # the sanitiser drops the second
MOST_CONTEXT = 200


def new_id() -> str:
    """An id that no other output in the notebook has. It leaves the user's random state alone."""
    return f"gradlint-{os.urandom(6).hex()}"


def text(raw: str, width: int | None = None) -> str:
    return escape(words.shown(raw, width))


def prose(raw: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", text(raw))


def sentences(lines: Iterable[str]) -> str:
    return "".join(f"<div>{prose(each)}</div>" for each in lines)


def place(span: Span) -> str:
    return f"<code>{text(words.place(span))}</code>"


def line(span: Span, emphasis: str) -> str:
    """A span's line, with the span in the given style."""
    before, after = span.line[: span.column - 1], span.line[span.column - 1 + len(span.excerpt) :]
    marked = f'<b style="{emphasis}">{text(span.excerpt, MOST_CONTEXT)}</b>'
    return f"{text(before.lstrip(), MOST_CONTEXT)}{marked}{text(after, MOST_CONTEXT)}"
