"""How deeply code is nested, told from its text. libcst needs memory by the square of the depth."""

from __future__ import annotations

import re
from collections import Counter

from gradlint.sources.lines import STRING

DEEPEST = 10_000  # Python accepts 200 brackets, and a few thousand operators in a chain
TOO_DEEP = f"it is nested more than {DEEPEST:,} levels deep"
STATEMENT = re.compile(r"\n[ \t]*(?:def|class|return|import|with|raise|assert) ")
NESTING_WORDS = ("if", "else", "for", "and", "or", "not", "lambda", "await")
TOKEN = re.compile(
    r"(?P<comment>#[^\n]*|\\\n)|(?P<opens>[(\[{])|(?P<closes>[)\]}])|(?P<ends>[,;\n])"
    rf"|(?P<nests>[-+*/%@&|^~.]+|<<|>>|\b(?:{'|'.join(NESTING_WORDS)})\b)"
    "|" + "|".join(STRING.replace("Q", quote) for quote in "\"'"),
    re.DOTALL,
)
BRANCH = re.compile(r"^([ \t]*)(el)?if\b", re.MULTILINE)


def too_deep_at(text: str) -> int | None:
    """The row at which the limit is passed. Most files have no stretch that is long enough to look into."""
    found = _long_elif_chain(text) if text.count("elif") > DEEPEST else None
    start = 0
    while found is None and len(text) - start > DEEPEST:
        statement = STATEMENT.search(text, start + DEEPEST * 4 // 5)
        end = statement.start() if statement else len(text)
        if end - start > DEEPEST and _may_nest(text[start:end]):
            found = _deep_expression(text, start, end)
        start = end
    return None if found is None else text.count("\n", 0, found) + 1


def _may_nest(text: str) -> bool:
    """Whether it has enough of what makes a level. Most long stretches are prose."""
    return sum(map(text.count, (*"([{-+*/%@&|^~.<>", *NESTING_WORDS))) > DEEPEST


def _long_elif_chain(text: str) -> int | None:
    lengths: Counter[str] = Counter()
    for branch in BRANCH.finditer(text):
        lengths[branch[1]] = lengths[branch[1]] + 1 if branch[2] else 0
        if lengths[branch[1]] > DEEPEST:
            return branch.start()
    return None


def _deep_expression(text: str, start: int, end: int) -> int | None:
    """Each open bracket is a level, and so is each operator since the last comma inside it."""
    depth, outer = 0, [0]
    for token in TOKEN.finditer(text, start, end):
        if token.lastgroup == "nests":
            depth += 1 if token[0].isalpha() or token[0] in ("**", "//", "<<", ">>") else len(token[0])
        elif token.lastgroup == "opens":
            outer.append(depth := depth + 1)
        elif token.lastgroup == "closes" and len(outer) > 1:
            depth = outer.pop()
        elif token.lastgroup == "ends" and (token[0] != "\n" or len(outer) == 1):
            depth = outer[-1]
        if depth > DEEPEST:
            return token.start()
    return None
