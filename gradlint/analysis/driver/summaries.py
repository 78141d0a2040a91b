"""Each function's summary: what its own code mentions, joined with the summaries of all that it may call."""

from __future__ import annotations

import builtins
from collections.abc import Collection

from gradlint.analysis.domain.summary import ANYTHING, Does, with_bits
from gradlint.analysis.driver.memo import Memo
from gradlint.analysis.driver.resolver import Definition, Resolver
from gradlint.analysis.driver.source import SourceFile
from gradlint.analysis.libraries import signs
from gradlint.core import facts
from gradlint.syntax.outline import ANY_MEMBER, DISCARDED, Mentions

SMALL = 12  # definitions
# To use what an attribute holds is not to build it, nor to start its training.
THROUGH_AN_ATTRIBUTE = ~(Does.BUILD | Does.FIT)


class Summaries:
    def __init__(self, names: Resolver) -> None:
        self._names = names
        self._direct, self._named = Memo(self._scan), Memo(self._scan_name)
        self._code_of, self._solved = Memo(self._find_code), Memo(self._solve)
        self._nearby, self._small = Memo(self._near), Memo(self._is_small)

    def own(self, definition: Definition) -> Does:
        """Without what it calls."""
        return self._direct[definition][0]

    def of(self, definition: Definition) -> Does:
        return self._solved[definition]

    def near(self, definition: Definition, calls: int) -> Does:
        """With only what is a few calls away. In a large library, all of it leads to almost everything."""
        return self._nearby[(*definition, calls)]

    def is_small(self, definition: Definition) -> bool:
        """Whether all that it may call is little."""
        return self._small[definition]

    def forget(self, sources: Collection[SourceFile]) -> None:
        for memo in (self._direct, self._named, self._code_of, self._solved, self._nearby, self._small):
            memo.forget(sources)

    def _solve(self, start: Definition) -> Does:
        """From callees to callers, until nothing changes. So recursion needs no care."""
        callers: dict[Definition, list[Definition]] = {start: []}
        reached = [start]
        for each in reached:
            if each not in self._solved:
                for callee in self._direct[each][1]:
                    if callee not in callers:
                        reached.append(callee)
                    callers.setdefault(callee, []).append(each)
        found = {
            each: int(self._solved[each] if each in self._solved else self.own(each)) for each in reached
        }
        while reached:
            callee = reached.pop()
            passed = found[callee] & int(THROUGH_AN_ATTRIBUTE) if callee[1].endswith("=") else found[callee]
            for caller in callers[callee]:
                if passed & ~found[caller]:
                    found[caller] |= passed
                    reached.append(caller)
        for each, does in found.items():
            self._solved.keep(each, with_bits(does))
        return self._solved[start]

    def _near(self, asked: tuple[SourceFile, str, int]) -> Does:
        definition, calls = asked[:2], asked[2]
        own, callees = self._direct[definition]
        if definition[1] not in definition[0].functions:
            return own
        if self.is_small(definition):
            return self.of(definition)
        if not calls:
            return own
        found = [own]
        for callee in callees:
            does = signs.union(self.near(each, calls - 1) for each in self._code_of[callee])
            found.append(does & THROUGH_AN_ATTRIBUTE if callee[1].endswith("=") else does)
        return signs.union(found)

    def _find_code(self, definition: Definition) -> list[Definition]:
        """What may run where it is used. For a class, that is making an object and calling it."""
        found = [definition]
        for source, name in found:
            if name in source.classes or name.endswith("="):
                for callee in self._direct[source, name][1]:
                    is_run = "." not in callee[1] or callee[1].endswith(("__", ".forward"))
                    if callee not in found and (is_run or name not in source.classes):
                        found.append(callee)
        return found

    def _scan(self, definition: Definition) -> tuple[Does, list[Definition]]:
        """Its own summary, and what it may call. To name a class is to call all its methods."""
        source, name = definition
        if name.isdigit():
            code = [source.pieces[int(name)].statement]
        elif name:
            code = [each.statement for each in source.binders.get(name, ()) if name in each.statement.binds]
        else:
            code = [
                each.statement
                for each in source.pieces
                if each.statement.kind not in ("import", "definition")
            ]
        if any(each.kind == "whole" for each in code):
            return ANYTHING, []
        every: list[Mentions] = [each.mentions for each in code]
        every += [each.mentions for each in source.functions.get(name, ())]
        if name.endswith("="):
            every.append(source.attributes[name[:-1]])
        owner, _, last = name.rpartition(".")
        methods = [
            each.name for statement in code for each in statement.functions if name and "." in each.name
        ]
        # Autograd calls a Function's `backward`, so what that does is not the doing of the class's user.
        callees = [(source, each) for each in methods if not each.endswith(".backward")]
        found = [signs.of_words([last]) & Does.FORWARD]
        for mentions in every:
            found += (signs.of_words(mentions.words), signs.of_texts(mentions.texts))
            if mentions.members:
                callees += self._names.members((source, owner), mentions.members)
            if last == "forward" and ANY_MEMBER in mentions.members:
                siblings = (each for each in source.functions if each.startswith(f"{owner}."))
                callees += [(source, each) for each in siblings if not each.endswith("__")]
            for dotted in mentions.names:
                does, definitions = self._named[source, dotted]
                found.append(does)
                callees += definitions
        return signs.union(found), list(dict.fromkeys(callees))

    def _scan_name(self, name: Definition) -> tuple[Does, list[Definition]]:
        """What it does if it is a library's, and the project's definitions that it may mean."""
        source, dotted = name
        does, definitions = Does.NOTHING, []
        for meaning in self._names.resolve(source, dotted.removesuffix(DISCARDED)):
            if isinstance(meaning, str):
                does |= _of_a_library_name(meaning, dotted.endswith(DISCARDED))
            else:
                definitions.append(meaning)
        return does, definitions

    def _is_small(self, definition: Definition) -> bool:
        reached = [definition]
        for each in reached:
            reached += [callee for callee in self._direct[each][1][: SMALL + 1] if callee not in reached]
            if len(reached) > SMALL:
                return False
        return True

    def gets_a_container(self, definition: Definition) -> bool:
        """Whether it reads an attribute, or calls a builder, that may give it layers in a plain container."""
        return any(
            Does.COLLECT in self.own(each)
            if each[1].endswith("=")
            else Does.RETURN_CONTAINER | Does.BUILD in self.own(each)
            for each in self._direct[definition][1]
        )


@facts.cached
def _of_a_library_name(qualified: str, is_discarded: bool) -> Does:
    package, _, name = qualified.partition(".")
    is_known = (
        hasattr(builtins, name.partition(".")[0]) if package == "builtins" else facts.is_library(package)
    )
    does = signs.of_name(qualified, is_discarded)
    return does if is_known or facts.for_call(qualified) else does | Does.UNKNOWN
