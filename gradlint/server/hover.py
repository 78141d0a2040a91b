"""What a hover says, in Markdown."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from gradlint.core.catalog import Rule
from gradlint.core.finding import Span
from gradlint.report import words
from gradlint.server.documents import Document
from gradlint.server.messages import Remark

WIDEST_CODE = 60
MARKUP = re.compile(r"[\\`*_\[\]<>&~$|]")


def of_value(word: Span, remarks: Iterable[Remark], document: Document) -> str:
    rows = (
        f"- {'' if is_sure else 'sometimes '}{_prose(says)}{_at(place, word, document) if place else ''}"
        for says, place, is_sure in remarks
    )
    return "\n".join([f"{_code(word.excerpt)}, as gradlint sees it:", "", *rows])


def of_rule(rule: Rule) -> str:
    """The page of `gradlint explain`."""
    sections = {
        "": _prose(rule.explanation),
        "**Flagged**\n\n": _example(rule.flagged),
        "**Fix:** ": _prose(words.general_help(rule)),
        "**Accepted**\n\n": _example(rule.accepted),
        "**When it is deliberate:** ": _prose(rule.deliberate),
    }
    title = f"**{rule.code} {rule.name}**: {_prose(rule.summary)}"
    return "\n\n".join([title, *(head + text for head, text in sections.items() if text)])


def _at(place: Span, word: Span, document: Document) -> str:
    """Such as " at line 3 of cell 2: `y = x.detach()`"."""
    code, is_here = _code(words.shown(place.line.strip(), WIDEST_CODE)), place.filename == word.filename
    if is_here and document.is_joined:
        return f" at {code}"
    cell = f" of cell {place.cell}" if place.cell and not (is_here and place.cell == word.cell) else ""
    file = "" if is_here else f" of {_code(os.path.relpath(place.filename, document.path.parent))}"
    return f" at line {place.row}{cell}{file}: {code}"


def _prose(text: str) -> str:
    """What stands in backticks is code, and the rest has no markup."""
    parts = re.split(r"(`[^`]+`)", text.strip())
    return "".join(part if number % 2 else MARKUP.sub(r"\\\g<0>", part) for number, part in enumerate(parts))


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * ("`" in text)
    return f"{fence}{padding}{words.shown(text)}{padding}{fence}"


def _example(programs: list[str]) -> str:
    return f"```python\n{programs[0].strip()}\n```" if programs else ""
