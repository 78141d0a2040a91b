"""All that the analysis learns of the project comes from here, one question at a time.

The questions are logged. A result holds for as long as each of its questions has the same answer.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path as File
from typing import Any, NamedTuple, TypeVar, cast

from gradlint.analysis.domain.summary import SETS_UP, TRAINS, Does, may_train
from gradlint.analysis.driver.resolver import Resolver
from gradlint.analysis.driver.source import Piece, SourceFile
from gradlint.analysis.driver.summaries import Summaries
from gradlint.analysis.libraries import signs
from gradlint.core import facts, models
from gradlint.core.finding import Span
from gradlint.sources import hydra
from gradlint.sources.config_files import ConfigFiles
from gradlint.sources.launch import Config, Launch, Launches
from gradlint.sources.reading import Unreadable
from gradlint.syntax.outline import SET, Imported

Question = tuple[Any, ...]  # the name of a method, and its arguments
Q = TypeVar("Q", bound=Callable[..., object])


NEAR = 2  # calls


class Unit(NamedTuple):
    """A top level or a function, as it is known before it runs."""

    name: str  # empty for a top level
    own: Does  # by its own code
    does: Does  # with what it calls


def question(method: Q) -> Q:
    @wraps(method)
    def ask(self: Index, *arguments: object) -> object:
        self.asked.add(key := (method.__name__, *arguments))
        if (answer := self._answers.get(key, key)) is key:
            asked, self.asked = self.asked, set()  # what the answer rests on is no question of the caller's
            try:
                answer = self._answers[key] = method(self, *arguments)
            finally:
                self._grounds[key], self.asked = self.asked, asked
        return answer

    return cast(Q, ask)


class Index:
    def __init__(self, launches: Launches, read: Callable[[File], SourceFile]) -> None:
        self._launches, self._project = launches, launches.project
        self._read, self._config_files = read, ConfigFiles(launches)
        self._sources: dict[File, SourceFile] = {}
        self._answers: dict[Question, object] = {}
        self._grounds: dict[Question, set[Question]] = {}  # of the answers since the last `forget`
        self._resting_on: dict[Question, set[Question]] = {}  # the same turned round, of the earlier ones
        self.asked: set[Question] = set()
        self._names = Resolver(self.source, self._project.find_module)
        self._summaries = Summaries(self._names)

    def source(self, path: File) -> SourceFile:
        """A folder stands for a package with no code of its own."""
        self.asked.add(("content", path))
        if path not in self._sources:
            is_folder = path not in self._project.written.chunks and self._project.disk.is_folder(path)
            self._sources[path] = SourceFile(path / "__init__.py", []) if is_folder else self._read(path)
        return self._sources[path]

    def answer(self, asked: Question) -> str:
        return repr(getattr(self, asked[0])(*asked[1:]))

    def forget(self, file: File) -> set[Question]:
        """Its text has changed. Gives the questions that may now have another answer."""
        for asked, grounds in self._grounds.items():
            for ground in grounds:
                self._resting_on.setdefault(ground, set()).add(asked)
        self._grounds.clear()
        reached = self._names.forget(self._sources.pop(file)) if file in self._sources else set()
        self._summaries.forget(reached)
        stale: set[Question] = {("content", file), *(("content", source.path) for source in reached)}
        pending = list(stale)
        for asked in pending:
            self._answers.pop(asked, None)
            pending += (fresh := self._resting_on.pop(asked, set()) - stale)
            stale |= fresh
        return stale

    # Code

    @question
    def module(self, name: str, level: int, importer: File, script: File | None) -> File | None:
        return self._project.find_module(name, level, importer, script)

    @question
    def imported(self, file: File, name: str) -> Imported | None:
        return self.source(file).imported(name)

    @question
    def starred(self, file: File, name: str, script: File | None) -> list[File | str]:
        """The files and libraries from which `import *` may bring the name, the likeliest first."""
        found: list[File | str] = []
        pending, seen = [file], {file}
        for importer in pending:
            for module, level, _ in reversed(self.source(importer).imports.get("*", [])):
                path = (
                    self.module(module, level, importer, script)
                    if level or not facts.is_library(module)
                    else None
                )
                if path and name in self.source(path).binders:
                    return [*found, path]
                if path and path not in seen:
                    seen.add(path)
                    pending.append(path)
                elif not (path or level):
                    found.append(module)
        return found

    @question
    def needed_for(self, file: File, name: str, is_running: bool) -> list[Piece]:
        """In a file that `is_running` as a script, only a statement that can wait is left to run."""
        source = self.source(file)
        return [each for each in source.needed_for(name) if not is_running or source.can_wait(each)]

    @question
    def set_up(self, file: File) -> list[Piece]:
        """What an import of the file must run at once, since it may make or change models and optimizers."""
        source = self.source(file)
        due = (
            piece
            for number, piece in enumerate(source.pieces)
            if not piece.statement.kind and self._summaries.of((source, str(number))) & (SETS_UP | TRAINS)
        )
        together = {each for piece in due for each in source.group_of(piece)}
        return [piece for piece in source.pieces if piece in together]

    @question
    def imports(self, file: File, script: File | None) -> list[File]:
        """The project's files that it imports itself."""
        found = []
        for module, level, name in (
            each for targets in self.source(file).imports.values() for each in targets
        ):
            if level or not facts.is_library(module):
                names = (module, f"{module}.{name}".lstrip(".")) if name else (module,)
                found += [self.module(each, level, file, script) for each in names]
        return sorted({each for each in found if each and each.suffix == ".py"})

    @question
    def all_imports(self, file: File, script: File | None) -> list[File]:
        """The file, and the project's files that it imports however indirectly."""
        found, seen = [file], {file}
        for each in found:
            found += (fresh := [other for other in self.imports(each, script) if other not in seen])
            seen.update(fresh)
        return found

    @question
    def has(self, file: File, words: tuple[str, ...]) -> bool:
        return not self.source(file).words.isdisjoint(words)

    @question
    def has_tests(self, file: File) -> bool:
        """Whether pytest would collect any from it."""
        if not (file.match("test_*.py") or file.match("*_test.py")):
            return False
        return any(name.rpartition(".")[2].startswith("test") for name in self.source(file).functions)

    @question
    def is_for_another_framework(self, file: File) -> bool:
        return self.source(file).is_for_another_framework

    @question
    def matching(self, file: File, pattern: str) -> list[str]:
        """Those of its words in which the pattern is found."""
        return sorted(filter(re.compile(pattern).search, self.source(file).words))

    @question
    def code_with(self, file: File, word: str) -> list[Piece]:
        return [piece for piece in self.source(file).pieces if word in piece.words]

    @question
    def classes_with(self, file: File, method: str) -> list[Piece]:
        pieces = self.source(file).pieces
        return [p for p in pieces if any(each.name.endswith(f".{method}") for each in p.statement.functions)]

    @question
    def decorated(self, script: File, key: str) -> list[tuple[File, str]]:
        """The decorated definitions, in all that the script imports, that have or mention this name."""
        sources = map(self.source, self.all_imports(script, None))
        return [(source.path, name) for source in sources for name in source.decorated.get(key.lower(), ())]

    @question
    def content(self, file: File) -> str:
        """A digest of it."""
        return self._project.disk.digest(self._project.written.home(file))

    # Summaries

    @question
    def summary(self, file: File, name: str) -> Does:
        return self._summaries.of((self.source(file), name))

    @question
    def near_summary(self, file: File, name: str, calls: int) -> Does:
        return self._summaries.near((self.source(file), name), calls)

    @question
    def is_small(self, file: File, name: str) -> bool:
        return self._summaries.is_small((self.source(file), name))

    @question
    def own_summary(self, file: File, name: str) -> Does:
        """Without what it calls."""
        return self._summaries.own((self.source(file), name))

    # Launches

    @question
    def config(self, name: str, mentioned_in: File, is_meant: bool) -> Config | None:
        return self._launches.config(name, mentioned_in, is_meant=is_meant)

    @question
    def model_type(self, checkpoint: str, mentioned_in: File) -> str | None:
        """By the config.json in the project's folder of this name, or else as a well-known name."""
        if not (saved := self._project.find_file(f"{checkpoint}/config.json", mentioned_in)):
            return models.model_type(checkpoint)
        with suppress(Unreadable, ValueError, RecursionError):
            match json.loads(self._project.disk.read(saved)):
                case {"model_type": str() as kind}:
                    return kind
        return None

    @question
    def launches(self, script: File) -> list[Launch]:
        return self._launches.commands_of(script)

    @question
    def config_file(self, name: str, mentioned_in: File, folder: str) -> Any:
        return self._config_files.named(name, mentioned_in, folder)

    @question
    def composed(self, file: File, folder: str, name: str, overrides: tuple[str, ...]) -> Any:
        """By Hydra, from a folder beside the file."""
        return hydra.Composition(self._config_files, self._project.written.place(file).parent / folder).of(
            name, overrides
        )

    @question
    def assigned(self, script: File, names: tuple[str, ...]) -> list[str]:
        """Those of the attributes that the script's code sets on anything but `self`."""
        every = [self._assigned_in(file) for file in self.all_imports(script, script)]
        return [name for name in names if any(name + SET in words for words in every)]

    @question
    def _assigned_in(self, file: File) -> set[str]:
        source = self.source(file)
        code = [("", each.statement.mentions) for each in source.pieces]
        code += [(name, each.mentions) for name, alike in source.functions.items() for each in alike]
        stores = ((name, word) for name, mentions in code for word in mentions.words if word.endswith(SET))
        return {
            word
            for name, word in stores
            if f"{name.rpartition('.')[0]}.{word.removesuffix(SET)}" not in source.attributes
        }

    @question
    def lies_beside_zero3(self, file: File) -> bool:
        names = (path.name for path in self._project.configs.get(file.parent, ()))
        return any((found := self._launches.config(name, file)) and found[1].stage == 3 for name in names)

    @question
    def pins(self, library: str, versions: str, script: File | None) -> tuple[Span, ...] | None:
        return self._launches.pins.within(library, versions, script)

    @question
    def summary_of_methods(self, file: File, script: File | None, name: str) -> Does:
        """Of all that have this name, in the file and in what it imports."""
        sources = map(self.source, self.all_imports(file, script))
        every = ((source, f"{cls}.{name}") for source in sources for cls in source.classes)
        return signs.union(self._summaries.of(each) for each in every if each[1] in each[0].functions)

    @question
    def units(self, file: File) -> dict[str, Unit]:
        """A function that trains nothing is judged only with the code near it."""
        source, found = self.source(file), {}
        for name in ("", *source.functions):
            own, does = self._summaries.own((source, name)), self._summaries.of((source, name))
            if name and does != own and not may_train(does):
                does = self._summaries.near((source, name), NEAR)
            if name.endswith(".__init__") and self._summaries.gets_a_container((source, name)):
                own |= Does.COLLECT
            if name.endswith(".__init__") and self._has_a_spare_layer(source, name.rpartition(".")[0]):
                own |= Does.SPARE
            if not name and self._summaries.is_small((source, name)):
                own = does
            if "." in name and (around := signs.of_method_name(name.rpartition(".")[2])):
                own, does = own | around, does | around
            found[name] = Unit(name, own, does)
        return found

    def _has_a_spare_layer(self, source: SourceFile, cls: str) -> bool:
        """Whether it builds one that none of its methods reads, and maybe another in the same way."""
        methods = (
            each for name, alike in source.functions.items() if name.startswith(f"{cls}.") for each in alike
        )
        read = {member for each in methods for member in each.mentions.members}
        built = {
            name: tuple(mentions.names)
            for name, mentions in source.attributes.items()
            if name.startswith(f"{cls}.") and Does.BUILD in self._summaries.of((source, f"{name}="))
        }
        ways = Counter(built.values())
        return any(
            ways[names] > 1 or Does.BUILD not in self._summaries.own((source, f"{name}="))
            for name, names in built.items()
            if name.rpartition(".")[2] not in read
        )

    @question
    def inherited_loops(self, file: File) -> dict[str, list[str]]:
        """For each class that has a hand in training: the methods of its ancestors that train.

        Or their `forward`, if that or `__init__` calls a method which the class overrides to build layers.
        """
        source, found = self.source(file), {}
        for cls in source.classes:
            own = [name for name in source.functions if name.rpartition(".")[0] == cls]
            if f"{cls}.forward" not in own and any(self._builds_for_forward(source, name) for name in own):
                found[cls] = ["forward"]
            if any(
                self._summaries.own((source, name)) & (Does.ZERO | Does.STEP | Does.BACKWARD) for name in own
            ):
                methods = [
                    name.rpartition(".")[2]
                    for holder, ancestor in self._names.lineage((source, cls))[1:]
                    for name in holder.functions
                    if name.rpartition(".")[0] == ancestor
                    and Does.BACKWARD in self._summaries.of((holder, name))
                ]
                if methods := [each for each in dict.fromkeys(methods) if f"{cls}.{each}" not in own]:
                    found[cls] = methods
        return found

    def _builds_for_forward(self, source: SourceFile, method: str) -> bool:
        cls, _, name = method.rpartition(".")
        if name == "__init__" or Does.BUILD not in self._summaries.own((source, method)):
            return False
        ancestors = self._names.lineage((source, cls))[1:]
        callers = (
            each
            for holder, base in ancestors
            for caller in ("__init__", "forward")
            for each in holder.functions.get(f"{base}.{caller}", ())
        )
        return any(name in each.mentions.members for each in callers)
