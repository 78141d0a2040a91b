"""A notebook that comes as one text, as from JupyterLab: its cells again, with their magics.

JupyterLab puts two blank rows between cells. Where a cell has two of its own, it is taken for two cells,
which means the same.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from gradlint.sources.lines import STRING

GAP = r"(?P<gap>\n\n\n(?![\s)\]}]|(?:else|elif|except|finally)\b))"
# The body of a cell magic may end in a quote or a backslash, so it is not always a valid string.
MAGIC = (
    r'get_ipython\(\)\.run_cell_magic\("(?P<name>\S+)", "(?P<line>[^\n]*?)", '
    r'"""(?P<body>.*?)"""\)(?=\n\n\n|\n*\Z)'
)
UNWRAPPED = r"^# START_CELL_MAGIC\(.*?^# END_CELL_MAGIC$"  # `%%time` and `%%capture`
STRINGS = [STRING.replace("Q", quote) for quote in "\"'"]
TOKEN = re.compile("|".join([GAP, MAGIC, UNWRAPPED, r"#[^\n]*", *STRINGS]), re.DOTALL | re.MULTILINE)
CELL_MAGIC = re.compile(MAGIC, re.DOTALL)
LINE_MAGIC = re.compile(r'get_ipython\(\)\.run_line_magic\("(\S+)", "(.*)"\)$', re.MULTILINE)
COMMAND = re.compile(r'get_ipython\(\)\.getoutput\("(.*)"\)$', re.MULTILINE)


def cells(text: str) -> Iterator[tuple[int, str]]:
    """Each with the number of the text's rows that lie above its first."""
    start = above = 0
    for end in [*(each.end() for each in TOKEN.finditer(text) if each["gap"]), len(text)]:
        cell = text[start:end]
        if magic := CELL_MAGIC.match(cell):  # its body begins on the row of the call
            body = magic["body"].replace('\\"\\"\\"', '"""')
            yield above - 1, f"%%{magic['name']}{_unescaped(magic['line'])}\n{body}"
        else:
            yield above, COMMAND.sub(r"!\1", LINE_MAGIC.sub(lambda m: f"%{m[1]}{_unescaped(m[2])}", cell))
        start, above = end, above + cell.count("\n")


def is_hidden(cell: str) -> bool:
    """JupyterLab drops the diagnostics of a cell that has a cell magic."""
    return cell.startswith(("%%", "# START_CELL_MAGIC("))


def _unescaped(text: str) -> str:
    return re.sub(r'\\(["\\])', r"\1", text)
