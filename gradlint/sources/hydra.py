"""Hydra's composition of a configuration from a defaults list, groups and a command's overrides."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradlint.sources import omega, plain
from gradlint.sources.config_files import ConfigFiles, Document
from gradlint.sources.plain import OPEN
from gradlint.sources.shell import UNKNOWN

HEADER = re.compile(r"\s*#[ \t]*@package[ \t]+(\S+)")
OVERRIDE = re.compile(r"(~|\+{0,2})([\w./@-]+)(?:=(.*))?", re.DOTALL)
SELF, GLOBAL, HERE = "_self_", "_global_", "_here_"
MOST_CONFIGS = 300
Package = tuple[str, ...]
Choice = tuple[str, Package]  # a group, and where its option goes


class Composition:
    def __init__(self, files: ConfigFiles, folder: Path) -> None:
        self._files, self._folder = files, folder
        self._choices: dict[Choice, Any] = {}
        self._left = MOST_CONFIGS

    def of(self, name: str, overrides: tuple[str, ...]) -> Any:
        """An override that is not understood may change anything."""
        added, values, is_sure = [], [], True
        for word in overrides:
            if not (found := OVERRIDE.fullmatch(word)) or (found[3] is None and found[1] != "~"):
                is_sure = False
                continue
            sign, key, value = found[1], found[2], omega.value_of(found[3] or "")
            if not self._files.disk.is_folder(self._folder / key.partition("@")[0].strip("/")):
                values.append((key, OPEN if sign == "~" else value))
            elif sign == "+":
                added.append({key: value})
            else:
                self._choices[_choice(key, "", ())] = None if sign == "~" else value
        if not self._read(name):
            return OPEN
        tree: Any = {}
        for package, content in reversed(list(self._parts(name, (), added=added))):
            tree = plain.merged(tree, plain.nested(list(package), content))
        for key, value in values:
            tree = omega.assigned(tree, key, value)
        tree = omega.resolved({key: each for key, each in tree.items() if key != "hydra"})
        return tree if is_sure else plain.likely(tree)

    def _parts(
        self, name: str, package: Package, is_placed: bool = False, added: Any = (), is_optional: bool = False
    ) -> Iterator[tuple[Package, dict[Any, Any]]]:
        """Last first, since a later `override` decides an earlier choice."""
        self._left -= 1
        document = self._read(name) if self._left > 0 else None
        if not (document and isinstance(document.content, dict)):  # it may be a dataclass in a ConfigStore
            is_nothing = document.content is None if document else is_optional
            yield from [] if is_nothing else [(package, {OPEN: OPEN})]
            return
        folder, content = posixpath.dirname(name), dict(document.content)
        if (header := HEADER.match(document.text)) and not is_placed:
            package = _package(header[1].replace("_group_", folder.replace("/", ".")), ())
        listed = content.pop("defaults", None)
        listed = listed if isinstance(listed, list) else []
        entries = [_entry(each) for each in (*listed, *[SELF] * (SELF not in listed), *added)]
        for keyword, key, option in entries:
            if keyword == "override":
                self._choices.setdefault(_choice(key, folder, package), option)
        for keyword, key, option in reversed(entries):
            if key == SELF:
                yield package, content
            elif keyword != "override" and not key.lstrip("/").startswith("hydra/"):
                yield from self._chosen(keyword, key, option, folder, package)

    def _chosen(
        self, keyword: str, key: str, option: Any, folder: str, around: Package
    ) -> Iterator[tuple[Package, dict[Any, Any]]]:
        is_placed = "@" in key
        if keyword == "config":
            path, at, place = key.partition("@")
            group, package = _choice(posixpath.dirname(path) + at + place, folder, around)
            option = posixpath.basename(path)
        else:
            group, package = _choice(key, folder, around)
            option = self._choices.get((group, package), option)
        for each in reversed(option) if isinstance(option, list) else [option] * (option is not None):
            if each is OPEN or "${" in str(each):  # it may be placed anywhere
                yield package if self._stays_inside(group) else (), {OPEN: OPEN}
            else:
                name = posixpath.join(group, str(each))
                yield from self._parts(name, package, is_placed, is_optional=keyword == "optional")

    def _stays_inside(self, group: str) -> bool:
        """Whether none of its options is placed at the top, as those of an experiment are."""
        names = self._files.disk.names(self._folder / group, "*.y*ml")
        documents = (self._read(posixpath.join(group, name)) for name in names)
        return not any(
            each and (header := HEADER.match(each.text)) and GLOBAL in header[1] for each in documents
        )

    def _read(self, name: str) -> Document | None:
        if UNKNOWN in name:
            return None
        return self._files.read(self._folder / (name if name.endswith((".yaml", ".yml")) else f"{name}.yaml"))


def _entry(entry: Any) -> tuple[str, str, Any]:
    """Its keyword, its group or path, and its option."""
    if isinstance(entry, dict) and len(entry) == 1:
        ((key, option),) = entry.items()
        keyword, _, group = str(key).rpartition(" ")
        return keyword.strip(), group, option
    return "config", str(entry), None


def _choice(key: str, folder: str, around: Package) -> Choice:
    group, at, place = key.partition("@")
    path = posixpath.normpath(posixpath.join("/", folder, group)).lstrip("/")
    return path, _package(place if at else group.replace("/", "."), around)


def _package(dotted: str, around: Package) -> Package:
    parts = [*around, *(each for each in dotted.split(".") if each not in ("", HERE))]
    while GLOBAL in parts:
        parts = parts[parts.index(GLOBAL) + 1 :]
    return tuple(parts)
