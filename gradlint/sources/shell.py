"""The commands of a shell script or Makefile, with the variables that it sets filled in."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

UNKNOWN = "\0"  # stands for what only a running shell could fill in
ANY_WORDS = UNKNOWN * 2  # for `"$@"`
HASH = "\1"  # stands for a `#` inside a word, where shlex would start a comment
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
MAKE_ASSIGNMENT = re.compile(r"^([A-Za-z_]\w*)[ \t]*[:?]*=[ \t]*(.*)")
ARRAY = re.compile(r"\s*(?:\w+\s+(?:-a\s+)?)?[A-Za-z_]\w*\+?=\((?![^#]*\))")
VARIABLE = re.compile(r"\$(\w+)|\$\((\w+)\)|\$\{(\w+)(?:\[[@*]\]|:?[-=]([^{}]*))?\}")
SUBSTITUTION = re.compile(r"\$\([^()]*\)|`[^`]*`")
OWN_ARGUMENTS = re.compile(r"\$\{?[@*]")
UNFILLED = re.compile(r"\$\{[^}]*[#%/^,\[][^}]*\}|\$\W?$|\$\(.*")  # such as `${NAME%.*}`
REDIRECTION = re.compile(r"[&|]?[<>]+[&|(]?|\)|\|&")
QUOTING = re.compile(r"""\\.|'[^']*'|(?<!\S)#.*|"(?:[^"\\]+|\\.)*(?:"|(?P<open>\\?$))""")
BLOCK_COMMENT = re.compile(
    r"""^[ \t]*(?::[ \t]+'[^']*'?|(?::[ \t]*)?<<-?[ \t]*['"]?(\w+)['"]?[ \t]*$.*?(?:^[ \t]*\1\s?$|\Z))""",
    re.MULTILINE | re.DOTALL,
)
PRINTERS = frozenset({"echo", "printf"})
SEPARATORS = frozenset({";", "&", "&&", "||", "|", ";;"})
PREFIXES = frozenset({"export", "declare", "local", "readonly", "env", "then", "do", "else", "-a"})
OPENERS = frozenset({"if", "case", "for", "while", "until", "select"})
CLOSERS = frozenset({"fi", "esac", "done", "}"})
MOST_LINE = 50_000  # characters of one command; a longer one is data
MOST_FILLED = 1_000_000  # characters that variables add to one script, as `A=$A$A` doubles without end
MOST_NESTING = 10
MOST_PATH = 4096


@dataclass(frozen=True)
class Command:
    row: int
    words: tuple[str, ...]
    folder: str  # where `cd` has led, relative to where the script was started
    firm_words: tuple[str, ...]  # the same, where what a condition or the caller may change is unknown too


class Variables(dict[str, str]):
    filled = 0
    takes_defaults = True  # `${NAME:-default}`, where the script has not set the name

    def expand(self, word: str) -> str:
        return VARIABLE.sub(self._value, word)

    def words(self, words: list[str]) -> tuple[str, ...]:
        """Splitting quoted words too looks inside `bash -c "..."` and `"${ARGS[@]}"`."""
        return tuple(part for word in words for part in _split(self.expand(word)))

    def assign(self, name: str, value: str, appends: bool = False) -> None:
        self[name] = self.expand(f"${name} {value}" if appends and name in self else value)

    def _value(self, use: re.Match[str]) -> str:
        unset = UNKNOWN if use[4] is None or not self.takes_defaults else self.expand(use[4])
        value = self.get(use[1] or use[2] or use[3], unset)
        self.filled += len(value)
        return value if self.filled <= MOST_FILLED else UNKNOWN


def commands(text: str, makefile: bool = False, start: str = "") -> Iterator[Command]:
    variables, firm = Variables(), Variables()
    firm.takes_defaults = False
    folder, depth = start, 0
    for row, line in _logical_lines(text):
        if makefile:
            folder = start  # each line of a recipe gets a new shell
            if setting := MAKE_ASSIGNMENT.match(line):
                variables.assign(setting[1], setting[2])
                firm.assign(setting[1], UNKNOWN if "?=" in line or setting[1] in firm else setting[2])
                continue
        for number, words in enumerate(_statements(line)):
            head = next((word for word in words if word not in PREFIXES), "")
            depth = max(0, depth + (head in OPENERS or "{" in words) - (head in CLOSERS))
            is_conditional = depth or (number and ("&&" in line or "||" in line))
            in_doubt = [each[1] for each in map(ASSIGNMENT.fullmatch, words) if each and is_conditional]
            if head in ("for", "read"):
                for name in words[words.index(head) + 1 :][: 1 if head == "for" else None]:
                    variables[name] = firm[name] = UNKNOWN
            while words and (words[0] in PREFIXES or ASSIGNMENT.fullmatch(words[0])):
                if setting := ASSIGNMENT.fullmatch(words.pop(0)):
                    name, appends, value = setting.groups()
                    if words[:1] == ["("]:
                        value, words = " ".join(word for word in words if word not in "()"), []
                    variables.assign(name, value, bool(appends))
                    firm.assign(name, value, bool(appends))
            if words[:1] == ["cd"] and len(words) == 2:
                folder = posixpath.join(folder, variables.expand(words[1]))
                folder = "" if UNKNOWN in folder or len(folder) > MOST_PATH else folder
            elif head in PRINTERS and "|" not in line and ">" not in line.replace(">&", ""):
                pass  # a hint for the reader
            elif filled := variables.words(words):
                yield Command(row, filled, folder, firm.words(words))
            firm.update(dict.fromkeys(in_doubt, UNKNOWN))


def arguments(words: tuple[str, ...]) -> tuple[str, ...]:
    """What a program gets of the words after its name. `ANY_WORDS` stands for the script's own arguments."""
    given = takewhile(lambda word: not REDIRECTION.fullmatch(word), words)
    return tuple(ANY_WORDS if OWN_ARGUMENTS.search(word) else UNFILLED.sub(UNKNOWN, word) for word in given)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Lines joined across backslashes, open quotes and open arrays, each with its first row."""
    lines = BLOCK_COMMENT.sub(lambda block: "\n" * block[0].count("\n"), text).split("\n")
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
    line = re.sub(r"(?<=\s)\d(?=[<>])", "", line)  # the 2 of `2>&1` is no argument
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
