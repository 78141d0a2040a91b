"""Iterators that pass on the items of another, which may be a generator that has not run yet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.values import Pending, Ref, Value, data
from gradlint.analysis.python import generators, loops
from gradlint.analysis.python.machine import Arguments, Machine

WRAPPERS = frozenset({"builtins.map", "builtins.enumerate", "builtins.iter"})


def is_wrapper(m: Machine, qualified: str) -> bool:
    return qualified in WRAPPERS or m.libraries.passes_items_on(qualified)


def wrapped(m: Machine, wrapper: Ref, args: Arguments) -> Value:
    """One of the `WRAPPERS`, whose arguments may be pending."""

    def run_whole() -> Value:
        return m.call(
            wrapper, replace(args, positional=[generators.forced(m, each) for each in args.positional])
        )

    def in_turns(source: Value, change: Callable[[Value], Value]) -> Pending:
        return Pending(
            run_whole,
            lambda read: loops.over(m, source, lambda v: read(change(v)), args.site),
            getattr(source, "code", None),
        )

    match wrapper.name, args.positional:
        case "builtins.map", [function, source]:
            return in_turns(source, lambda item: m.call(function, Arguments(args.site, [item])))
        case name, [source, *_] if isinstance(source, Pending) or generators.code_of_member(
            source, "__iter__"
        ):
            is_counted = name == "builtins.enumerate"
            return in_turns(source, lambda item: sequence([data(), item]) if is_counted else item)
    return run_whole()
