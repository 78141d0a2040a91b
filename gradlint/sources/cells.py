"""IPython's syntax as Python with the same rows, and the shell commands in it.

IPython's own transformer drops rows, starts again after each command, and is slow to import. So it gets only
the rare forms: prompts, `name?` and autocalls.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

from gradlint.sources import lines
from gradlint.sources.shell import UNKNOWN

TRANSPARENT_MAGICS = frozenset({"time", "timeit", "capture", "prun", "gradcheck"})
SHELL_MAGIC = re.compile(r"(?:ba|z)?sh\b|shell|sx|system|!|script .*\b(?:ba|z)?sh\b")
COMMENT = re.compile(r"[ \t\f]*(?:#.*)?\n")
CELL_MAGIC = re.compile(r"[ \t]*%%(\w+|!)(?!\S)(.*)")
TARGET = r"""(?:[\w(\[*](?:[\w.,*()\[\] \t]|"\w*"|'\w*')*=[ \t]*)?"""
CONTINUED = r"(?:.*\\\n)*.*"
TIMED = re.compile(rf"([ \t]*)({TARGET})(%time[ \t]+)(?=\S)")
ESCAPE = re.compile(rf"([ \t]*{TARGET})(!!|!|%)({CONTINUED})")
AUTOMAGIC = re.compile(
    r"([ \t]*)()((?:pip|conda|mamba|micromamba|uv|cd|ls|ll|cat|cp|mv|rm|mkdir|rmdir|env|set_env|run|time"
    r"|timeit|load|load_ext|reload_ext|autoreload|matplotlib|tensorboard|config|reset|who|whos|pinfo|sx)"
    rf"[ \t]+(?![-+*/|&:]?=|[\s(]){CONTINUED})"
)
RARE = re.compile(r"([ \t]*)([?,;/].*|[^\s#'\"][^\n#'\"]*\?)$", re.MULTILINE)
PROMPT = re.compile(r"[ \t]*(?:>>>|In \[\d+\]:)")
EXPANSION = re.compile(r"\{\{|\}\}|\$\{\w+(?::?[-=][^{}]*)?\}|(\$?\{[^{}]*\})")


@dataclass(frozen=True)
class CellMagic:
    """A cell magic whose body is not the kernel's Python."""

    name: str
    arguments: str
    row: int
    body: str


@dataclass(frozen=True)
class ShellEscape:
    """Text for a shell of its own, or the folder that `%cd` moves the kernel to."""

    row: int
    text: str
    is_cd: bool = False


@dataclass(frozen=True)
class Translation:
    python: str
    escapes: tuple[ShellEscape, ...] = ()
    magic: CellMagic | None = None


def translate(text: str, magics: Collection[str] = (), is_whole: bool = True) -> Translation:
    """`magics` are further cell magics whose body is Python. A part of a script keeps its indent."""
    head, start = "", 0
    while found := COMMENT.match(text, start) or CELL_MAGIC.match(text, start):
        start = found.end()
        if found.re is COMMENT:
            head += found[0]
        elif found[1] not in TRANSPARENT_MAGICS and found[1] not in magics:
            magic = CellMagic(found[1], found[2].strip(), head.count("\n") + 1, text[start + 1 :])
            call = f"get_ipython().run_cell_magic({magic.name!r}, {magic.arguments!r}, {magic.body!r})"
            is_shell = SHELL_MAGIC.match(f"{magic.name} {magic.arguments}")
            escapes = (ShellEscape(magic.row + 1, magic.body),) if is_shell else ()
            return Translation(head + call + "\n" * text.count("\n", start), escapes, magic)
    body = _without_prompts(_dedented(text[start:])) if is_whole else text[start:]
    return _translate_lines(head + body)


def _dedented(text: str) -> str:
    indent = text[: len(text) - len(text.lstrip(" \t"))]
    if not indent or COMMENT.match(f"{text}\n"):
        return text
    return "\n".join(line.removeprefix(indent) for line in text.split("\n"))


def _without_prompts(text: str) -> str:
    if not ((">>>" in text or "In [" in text) and any(map(PROMPT.match, lines.logical(text)))):
        return text
    from IPython.core.inputtransformer2 import classic_prompt, ipython_prompt

    # A bare prompt would lose its newline with it.
    rows = [f"{row} \n" if row in (">>>", "...") else f"{row}\n" for row in text.split("\n")]
    return "".join(ipython_prompt(classic_prompt(rows)))[:-1]


def _translate_lines(text: str) -> Translation:
    done: list[str] = []
    escapes: list[ShellEscape] = []
    start, row = 0, 1
    while start <= len(text):
        lead = ""
        if timed := TIMED.match(text, start):
            lead, start = timed[1] + (timed[2] and timed[2] + " " * len(timed[3])), timed.end()
        if found := ESCAPE.match(text, start) or _automagic(text, start):
            end, command = found.end(), found[3].replace("\\\n", " ").rstrip()
            line = found[1] + _call(found[1], found[2], command) + "\n" * found[3].count("\n")
            escapes += _escapes(row, found[2], command)
        elif found := RARE.match(text, start):
            end, line = found.end(), found[1] + _by_ipython(found[2])
        else:
            end = lines.end_of(text, start)
            line = text[start:end]
        done.append(lead + line)
        start, row = end + 1, row + text.count("\n", start, end) + 1
    return Translation("\n".join(done), tuple(escapes))


def _automagic(text: str, start: int) -> re.Match[str] | None:
    """A magic without its `%`, where the line is not Python."""
    found = AUTOMAGIC.match(text, start)
    goes_on = found and sum(map(found[3].count, "([{")) > sum(map(found[3].count, ")]}"))
    return found if found and not goes_on and lines.syntax_error(found[3]) else None


def _call(target: str, sign: str, command: str) -> str:
    if sign.startswith("!"):
        return f"get_ipython().{'getoutput' if target.strip() or sign == '!!' else 'system'}({command!r})"
    name, _, arguments = command.partition(" ")
    if name.endswith("?"):
        name, arguments = "pinfo", sign + name.rstrip("?")
    return f"get_ipython().run_line_magic({name!r}, {arguments!r})"


def _escapes(row: int, sign: str, command: str) -> list[ShellEscape]:
    """IPython fills in `{name}` from the kernel, so its value is not known."""
    command = EXPANSION.sub(lambda use: UNKNOWN if use[1] else use[0], command)
    if sign.startswith("!"):
        return [ShellEscape(row, command)]
    name, _, arguments = command.partition(" ")
    if name == "run":
        return [ShellEscape(row, f"python {arguments}")]
    return [ShellEscape(row, arguments, name == "cd")] if name in ("cd", "sx", "system") else []


def _by_ipython(line: str) -> str:
    if len(line) > 1000 or not line.isprintable():  # its search is quadratic, and it uses `splitlines`
        return line
    from IPython.core.inputtransformer2 import TransformerManager

    try:
        return str(TransformerManager().transform_cell(line)).removesuffix("\n").replace("\n", " ")
    except Exception:  # it raises whatever it trips over, and the parser will say what is wrong
        return line
