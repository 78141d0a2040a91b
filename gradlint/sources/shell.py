"""The commands of a shell script or Makefile, with the variables that it sets filled in."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

UNKNOWN = "\0"  # stands for what only a running shell could fill in
HASH = "\1"  # stands for a `#` inside a word, where shlex would start a comment
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
MAKE_ASSIGNMENT = re.compile(r"^([A-Za-z_]\w*)[ \t]*[:?]*=[ \t]*(.*)")
ARRAY = re.compile(r"\s*(?:\w+\s+(?:-a\s+)?)?[A-Za-z_]\w*\+?=\((?![^#]*\))")
VARIABLE = re.compile(r"\$(\w+)|\$\((\w+)\)|\$\{(\w+)(?:\[[@*]\]|:?[-=]([^{}]*))?\}")
SUBSTITUTION = re.compile(r"\$\([^()]*\)|`[^`]*`")
QUOTING = re.compile(r"""\\.|'[^']*'|(?<!\S)#.*|"(?:[^"\\]+|\\.)*(?:"|(?P<open>\\?$))""")
SEPARATORS = frozenset({";", "&", "&&", "||", "|", ";;"})
PREFIXES = frozenset({"export", "declare", "local", "readonly", "env", "then", "do", "else", "-a"})
MOST_LINE = 50_000  # characters of one command; a longer one is data
MOST_FILLED = 1_000_000  # characters that variables add to one script, as `A=$A$A` doubles without end
MOST_NESTING = 10
MOST_PATH = 4096


@dataclass(frozen=True)
class Command:
    row: int
    words: tuple[str, ...]
    folder: str  # where `cd` has led, relative to where the script was started


class Variables(dict[str, str]):
    filled = 0

    def expand(self, word: str) -> str:
        return VARIABLE.sub(self._value, word)

    def _value(self, use: re.Match[str]) -> str:
        value = self.get(use[1] or use[2] or use[3], UNKNOWN if use[4] is None else self.expand(use[4]))
        self.filled += len(value)
        return value if self.filled <= MOST_FILLED else UNKNOWN


def commands(text: str, makefile: bool = False, start: str = "") -> Iterator[Command]:
    variables = Variables()
    folder = start
    for row, line in _logical_lines(text):
        if makefile:
            folder = start  # each line of a recipe gets a new shell
            if setting := MAKE_ASSIGNMENT.match(line):
                variables[setting[1]] = variables.expand(setting[2])
                continue
        for words in _statements(line):
            while words and (words[0] in PREFIXES or ASSIGNMENT.fullmatch(words[0])):
                if setting := ASSIGNMENT.fullmatch(words.pop(0)):
                    name, appends, value = setting.groups()
                    if words[:1] == ["("]:
                        value, words = " ".join(word for word in words if word not in "()"), []
                    earlier = f"${name} " if appends and name in variables else ""
                    variables[name] = variables.expand(earlier + value)
            if words[:1] == ["cd"] and len(words) == 2:
                folder = posixpath.join(folder, variables.expand(words[1]))
                folder = "" if UNKNOWN in folder or len(folder) > MOST_PATH else folder
            # Splitting quoted words too looks inside `bash -c "..."` and `"${ARGS[@]}"`.
            elif filled := [part for word in words for part in _split(variables.expand(word))]:
                yield Command(row, tuple(filled), folder)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Lines joined across backslashes, open quotes and open arrays, each with its first row."""
    lines = text.split("\n")
    row = 0
    while row < len(lines):
        first, line = row + 1, lines[row]
        row += 1
        parts, in_quotes = [], False
        in_array, is_comment = bool(ARRAY.match(line)), line.lstrip().startswith("#")
        while row < len(lines) and not is_comment:
            in_quotes = any(each.lastgroup for each in QUOTING.finditer('"' * in_quotes + line))
            if line.endswith("\\"):
                parts.append(f"{line[:-1]} ")
            elif in_array or (in_quotes and row - first < 100):
                parts.append(f"{line}\n")
            else:
                break
            line = lines[row]
            in_array = in_array and not line.partition("#")[0].rstrip().endswith(")")
            row += 1
        if not is_comment and 0 < len(line := "".join([*parts, line])) <= MOST_LINE:
            yield first, line


def _statements(line: str) -> Iterator[list[str]]:
    line = re.sub(r"\$\((\w+)\)", r"${\1}", re.sub(r"(?<=[^\s;&|(])#", HASH, line))
    for _ in range(MOST_NESTING):
        line, count = SUBSTITUTION.subn(UNKNOWN, line)
        if not count:
            break
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = [word.replace(HASH, "#") for word in lexer]
    except ValueError:  # a stray quote, as in the prose of a here-document
        return
    statement: list[str] = []
    for word in [*words, ";"]:
        if word in SEPARATORS:
            yield statement
            statement = []
        else:
            statement.append(word)


def _split(word: str) -> list[str]:
    parts = word.split()
    is_config = word.endswith((".json", ".yaml", ".yml")) and word == " ".join(parts)
    is_one_path = is_config and not any(part[0] == "-" or part.endswith(".py") for part in parts)
    return [word] if is_one_path else parts
