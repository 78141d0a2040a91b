"""The findings that a project already had, known by their text and not by their position."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from gradlint.core import data
from gradlint.core.finding import Finding, Severity
from gradlint.core.storage import write_atomically

FORMAT = 1
LONGEST = 300
DEFINITION = re.compile(r"\s*(?:async\s+)?(?:def|class)\s+(\w+)")


@dataclass(frozen=True, order=True)
class Entry:
    file: str  # from the baseline's folder
    scope: str  # the classes and functions around the cause
    code: str
    severity: str
    cause: str  # the faulty expression, up to its arguments
    line: str
    after: str  # the line of code above


# What an entry must share with a finding, beside file and code. The closest likeness is tried first.
LIKENESSES = (("scope", "line", "after"), ("scope", "line"), ("line",), ("scope", "cause"))


class Baseline:
    def __init__(self, path: Path, entries: Iterable[Entry] = ()) -> None:
        self.path, self.entries = path, list(entries)

    @classmethod
    def read(cls, path: Path) -> Baseline:
        try:
            whole = json.loads(path.read_bytes())
        except OSError as error:
            hint = "; `--write-baseline` makes one" if isinstance(error, FileNotFoundError) else ""
            raise data.BadFile(f"cannot read the baseline {path}: {error.strerror}{hint}") from error
        except (ValueError, RecursionError) as error:
            raise data.BadFile(
                f"the baseline {path} is not valid JSON ({error}); mend or delete it"
            ) from error
        data.require_format(path, whole.get("format") if isinstance(whole, dict) else None, FORMAT)
        listed = whole.get("findings")
        if not (isinstance(listed, list) and all(map(_is_entry, listed))):
            raise data.BadFile(f"the baseline {path} has damaged `findings`; mend or delete it")
        return cls(path, (Entry(**each) for each in listed))

    def write(self) -> None:
        """An entry a line, in a fixed order and with no positions, so that branches merge."""
        rows = ",".join(f"\n    {json.dumps(asdict(entry))}" for entry in sorted(self.entries))
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(
                self.path, f'{{\n  "format": {FORMAT},\n  "findings": [{rows}\n  ]\n}}\n'.encode()
            )
        except OSError as error:
            raise data.BadFile(f"cannot write the baseline {self.path}: {error.strerror}") from error

    def file_of(self, entry: Entry) -> Path:
        return Path(os.path.abspath(self.path.parent / entry.file))

    def entry(self, finding: Finding, lines: Sequence[str]) -> Entry:
        """`lines` are those of the cause's script or cell."""
        span = finding.span
        above = [line for line in lines[: span.row - 1] if _code(line)]
        scope, indent = [], _indent(span.line)
        for line in reversed(above):
            if _indent(line) < indent and not line.lstrip().startswith(")"):
                indent = _indent(line)
                scope += DEFINITION.findall(line)[:1] if DEFINITION.match(line) else []
        file = Path(os.path.relpath(span.filename, self.path.parent)).as_posix()
        cause = re.split(r"(?<=\w)\(", span.excerpt)[0]
        texts = _code(cause), _code(span.line), _code(above[-1]) if above else ""
        return Entry(file, ".".join(reversed(scope)), finding.code, finding.severity.value, *texts)

    def match(self, found: Sequence[Entry]) -> dict[int, int]:
        """For each of these that is known, by position, the position of the one entry that stands for it."""
        gone = {entry.file for entry in self.entries if not os.path.lexists(self.file_of(entry))}
        pairs: dict[int, int] = {}
        for parts in LIKENESSES:
            self._pair(found, pairs, ("file", *parts), lambda entry: True)
        for parts in LIKENESSES[:2]:  # the file was renamed
            self._pair(found, pairs, parts, lambda entry: entry.file in gone and bool(entry.line))
        return pairs

    def _pair(
        self,
        found: Sequence[Entry],
        pairs: dict[int, int],
        parts: Sequence[str],
        counts: Callable[[Entry], bool],
    ) -> None:
        def key(entry: Entry) -> tuple[str, ...]:
            return entry.code, *(_as_formatted(getattr(entry, part), part) for part in parts)

        free, taken = defaultdict(list), set(pairs.values())
        for position, entry in enumerate(self.entries):
            if position not in taken and counts(entry):
                free[key(entry)].append(position)
        for number, entry in enumerate(found):
            alike = [] if number in pairs else free[key(entry)]
            # What was only possible is new once it fails the run.
            known = next((n for n in alike if _fails(self.entries[n]) or not _fails(entry)), None)
            if known is not None:
                alike.remove(known)
                pairs[number] = known


def _is_entry(value: object) -> bool:
    return (
        isinstance(value, dict)
        and value.keys() == {each.name for each in fields(Entry)}
        and all(isinstance(text, str) for text in value.values())
    )


def _fails(entry: Entry) -> bool:
    return entry.severity in (Severity.ERROR.value, Severity.WARNING.value)


def _code(line: str) -> str:
    return re.split(r"(?:^|\s)#", line, maxsplit=1)[0].strip()[:LONGEST]


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _as_formatted(text: str, part: str) -> str:
    return text if part == "file" else "".join(text.split()).replace("'", '"')
