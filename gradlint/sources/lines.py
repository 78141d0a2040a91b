"""Python's logical lines, found also in text that is not valid Python."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator

# A closing quote is optional, so that no match fails after a long search.
STRING = r"""QQQ(?:[^Q\\]+|\\.|Q(?!QQ))*(?:QQQ)?|Q(?:[^Q\\\n]+|\\.)*Q?"""
TOKEN = re.compile(
    "|".join([r"#[^\n]*|\\\n|[][(){}\n]", STRING.replace("Q", '"'), STRING.replace("Q", "'")]), re.DOTALL
)


def end_of(text: str, start: int) -> int:
    """Where the logical line that begins at `start` ends: at its newline, or with the text."""
    depth = 0
    for token in TOKEN.finditer(text, start):
        if token[0] == "\n" and depth <= 0:
            return token.start()
        depth += (token[0] in "([{") - (token[0] in ")]}")
    return len(text)


def logical(text: str) -> Iterator[str]:
    """Joined by newlines, these give the text again."""
    start = 0
    while start <= len(text):
        end = end_of(text, start)
        yield text[start:end]
        start = end + 1


def syntax_error(text: str) -> SyntaxError | None:
    """What the running Python has against the text."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(text)
    except SyntaxError as error:
        return error
    except (ValueError, RecursionError, MemoryError) as error:
        return SyntaxError(str(error) or "it is nested too deeply")
    return None
