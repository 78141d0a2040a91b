"""Syntax that is newer than the running Python's, blanked out so that its `ast` can outline the rest."""

from __future__ import annotations

import re

import libcst as cst
from libcst.metadata import ByteSpanPositionProvider, MetadataWrapper

from gradlint.sources import lines

STRINGS = ("FormattedString", "TemplatedString", "ConcatenatedString")
BREAK = b"\0"  # holds the place of a line break, which gets its backslash once all is blanked


def blanked(text: str) -> str:
    """Without type parameters, `type` keywords and new kinds of string. The rest keeps its place."""
    wrapper = MetadataWrapper(cst.parse_module(text), unsafe_skip_copy=True)
    spans, data = wrapper.resolve(ByteSpanPositionProvider), bytearray(text.encode())
    for node, span in sorted(spans.items(), key=lambda each: each[1].length):  # inner ones first
        place = slice(span.start, span.start + span.length)
        code = bytes(data[place])
        if isinstance(node, cst.TypeParameters):
            data[place] = _spaces(code)
        elif isinstance(node, cst.TypeAlias):
            data[place] = code.replace(b"type", b"0  ;", 1)
        elif type(node).__name__ in STRINGS and lines.syntax_error(f"({code.decode()})"):
            data[place] = b"(" + _spaces(code[1:-1]) + b")"
    return data.replace(BREAK, b"\\\n").decode()


def _spaces(code: bytes) -> bytes:
    return re.sub(rb"[^\n\0]", b" ", code).replace(b"\n", BREAK)
