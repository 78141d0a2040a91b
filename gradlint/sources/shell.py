"""The commands of a shell script or Makefile, with the variables that it sets filled in."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

UNKNOWN = "\0"  # stands for what only a running shell could fill in
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
MAKE_ASSIGNMENT = re.compile(r"^([A-Za-z_]\w*)[ \t]*[:?]*=[ \t]*(.*)")
ARRAY = re.compile(r"\s*(?:\w+\s+(?:-a\s+)?)?[A-Za-z_]\w*\+?=\((?![^#]*\))")
VARIABLE = re.compile(r"\$(\w+)|\$\((\w+)\)|\$\{(\w+)(?:\[[@*]\]|:?[-=]([^{}]*))?\}")
SUBSTITUTION = re.compile(r"\$\([^()]*\s[^()]*\)|`[^`]*`")
SEPARATORS = frozenset({";", "&", "&&", "||", "|", ";;"})
PREFIXES = frozenset({"export", "declare", "local", "readonly", "env", "then", "do", "else", "-a"})


@dataclass(frozen=True)
class Command:
    row: int
    words: tuple[str, ...]
    folder: str  # where `cd` has led, relative to where the script was started


def commands(text: str, makefile: bool = False) -> Iterator[Command]:
    variables: dict[str, str] = {}
    folder = ""
    for row, line in _logical_lines(text):
        if makefile:
            folder = ""  # each line of a recipe gets a new shell
            if setting := MAKE_ASSIGNMENT.match(line):
                variables[setting[1]] = _expand(setting[2], variables)
                continue
        for words in _statements(line):
            while words and (words[0] in PREFIXES or ASSIGNMENT.fullmatch(words[0])):
                if setting := ASSIGNMENT.fullmatch(words.pop(0)):
                    name, appends, value = setting.groups()
                    if words[:1] == ["("]:
                        value, words = " ".join(word for word in words if word not in "()"), []
                    earlier = variables.get(name, "") + " " if appends else ""
                    variables[name] = earlier + _expand(value, variables)
            # Splitting quoted words too looks inside `bash -c "..."` and `"${ARGS[@]}"`.
            filled = [part for word in words for part in _split(word, variables)]
            if filled[:1] == ["cd"] and len(filled) == 2:
                folder = "" if UNKNOWN in filled[1] else f"{folder}{filled[1]}/"
            elif filled:
                yield Command(row, tuple(filled), folder)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Lines joined across backslashes, open quotes and open arrays, each with its first row."""
    lines = text.splitlines()
    row = 0
    while row < len(lines):
        first, line = row + 1, lines[row]
        row += 1
        in_array = bool(ARRAY.match(line))
        while row < len(lines) and not line.lstrip().startswith("#"):
            if line.endswith("\\"):
                line = f"{line[:-1]} {lines[row]}"
            elif in_array or (line.partition(" #")[0].count('"') % 2 and row - first < 100):
                line = f"{line}\n{lines[row]}"
                in_array = in_array and not lines[row].partition("#")[0].rstrip().endswith(")")
            else:
                break
            row += 1
        yield first, line


def _statements(line: str) -> Iterator[list[str]]:
    while SUBSTITUTION.search(line):
        line = SUBSTITUTION.sub(UNKNOWN, line)
    lexer = shlex.shlex(re.sub(r"\$\((\w+)\)", r"${\1}", line), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:  # a stray quote, as in the prose of a here-document
        return
    statement: list[str] = []
    for word in [*words, ";"]:
        if word in SEPARATORS:
            yield statement
            statement = []
        else:
            statement.append(word)


def _expand(word: str, variables: dict[str, str]) -> str:
    def value(use: re.Match[str]) -> str:
        default = UNKNOWN if use[4] is None else _expand(use[4], variables)
        return variables.get(use[1] or use[2] or use[3], default)

    return VARIABLE.sub(value, word)[:100_000]  # `A=$A$A`, repeated, would double without end


def _split(word: str, variables: dict[str, str]) -> list[str]:
    filled = _expand(word, variables)
    is_one_path = re.fullmatch(r"[^-\s]\S*(?: [^-\s]\S*)*\.(?:json|ya?ml)", filled) and ".py " not in filled
    return [filled] if is_one_path else filled.split()
