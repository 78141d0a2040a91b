"""Where a syntax error is, and what to call it. Python's own parser does both better than libcst."""

from __future__ import annotations

import re

import libcst as cst

from gradlint.sources import lines

REFUSALS = (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError, ValueError)
HEADER = re.compile(r":[ \t]*(?:#.*)?\Z")
KEYWORD = re.compile(r"@|(?:def|class|async|elif|except)\b")
# For each kind of line: what must come before it, and a line of that kind which every Python accepts.
STAND_INS = {
    "@": ("", "@x"),
    "def": ("", "def f():"),
    "class": ("", "class C:"),
    "async": ("", "def f():"),
    "elif": ("if x: pass\n", "elif x:"),
    "except": ("try: pass\n", "except X:"),
}


def explain(text: str, refusal: Exception) -> tuple[int, str]:
    """The row and the cause of libcst's refusal of this text."""
    if conflict := re.search("^<<<<<<< ", text, re.MULTILINE):
        return text.count("\n", 0, conflict.start()) + 1, "an unresolved merge conflict"
    if "\0" in text:
        return text.count("\n", 0, text.index("\0")) + 1, "a NUL byte"
    older = "\n".join(map(_without_new_syntax, lines.logical(text)))
    if error := lines.syntax_error(older):
        return error.lineno or 1, error.msg
    if isinstance(refusal, cst.ParserSyntaxError):
        return refusal.raw_line, "invalid syntax"
    return 1, str(refusal)


def _without_new_syntax(line: str) -> str:
    """A stand-in for a logical line that libcst accepts and the running Python does not."""
    code = line.lstrip()
    keyword = KEYWORD.match(code)
    before, stand_in = STAND_INS[keyword[0]] if keyword else ("", "if x:")
    if code.startswith("@"):
        after = "\ndef f(): pass\n"
    elif HEADER.search(code):
        after = "\n  pass\n"
    else:
        after, stand_in = "\n", f"{stand_in} pass" if keyword else "pass"
    alone = before + code + after
    if not lines.syntax_error(alone):
        return line
    try:
        cst.parse_module(alone)
    except REFUSALS:
        return line
    return line[: len(line) - len(code)] + stand_in + "\n" * code.count("\n")
