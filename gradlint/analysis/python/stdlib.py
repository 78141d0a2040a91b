"""The builtins and standard-library functions that carry values which matter here."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import cast

from gradlint.analysis.domain import amounts, configured, paths
from gradlint.analysis.domain.joins import join_all, sequence
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.values import (
    NEVER,
    NONE,
    REST,
    Cells,
    Cond,
    Const,
    Grad,
    Items,
    Manager,
    Map,
    Obj,
    Param,
    Partial,
    Seq,
    Source,
    Super,
    Value,
    data,
)
from gradlint.analysis.python import (
    conditions,
    containers,
    functional,
    generators,
    managers,
    name_tests,
    reflection,
    registries,
)
from gradlint.analysis.python.machine import Arguments, Machine

SCALAR_TYPES = frozenset({"builtins.int", "builtins.float", "builtins.str", "builtins.bool"})


def call(m: Machine, qualified: str, args: Arguments) -> Value | None:
    """None for a function that is not modelled here."""
    if qualified.partition(".")[0] not in sys.stdlib_module_names:
        return _iteration(m, "iter", args) if m.libraries.passes_items_on(qualified) else None
    name, given, site = qualified.removeprefix("builtins."), args.positional, args.site
    match name, given:
        case "super", _ if m.frame.function and (owner := m.frame.function.owner) and m.frame.receiver:
            return Super(owner, m.frame.receiver)
        case "print" | "str" | "repr", _:
            for value in given:
                m.libraries.shown(m, value, site)
            return given[0] if name == "str" and given and isinstance(given[0], Const) else data()
        case "float" | "int", [Const() as value]:
            return value
        case "round", [value]:
            return amounts.rounded(value, m.libraries.operate(m, name, given, site))
        case "abs" | "round" | "min" | "max" | "pow", _:
            return m.libraries.operate(m, name, given, site)
        case "sum", [lists, Seq() as start]:
            joined = containers.concatenate(m, [start, *containers.iterate(m, lists).values])
            return sequence(joined.items.values, exact=False)
        case "sum", _:
            containers.consume(m, given[0] if given else NONE, site)
            summands = [each for value in given[:1] for each in containers.iterate(m, value).values]
            return m.libraries.operate(m, "add", [*summands, *given[1:]], site)
        case "len", [Param() | Grad() as value]:
            return m.libraries.operate(m, "size", [value], site)
        case "range", [Const(1)]:
            return sequence([data()])
        case "range", [stop] | [_, stop]:
            return amounts.counting_to(stop)
        case "len", _:
            return amounts.length()
        case "range" | "type" | "id", _:
            return data()
        case "any" | "all", [tests] if any(map(conditions.asks_for_a_graph, flattened([tests]))):
            return conditions.about(paths.TermFilter(object()))
        case "any" | "all", [Seq(items=Items(tests, exact=True))] if {*map(type, tests)} == {Cond}:
            return name_tests.joined(cast(tuple[Cond, ...], tests), is_and=name == "all")
        case "re.search" | "re.match" | "re.fullmatch", _ if test := name_tests.search(name, args):
            return test
        case "re.compile", [Const(str()) as pattern] if not args.keywords:
            return name_tests.compiled(pattern)
        case "os.path.exists" | "os.path.isfile", [Const(str() as path)]:
            return conditions.about(paths.Exists(path, object()))
        case "any" | "all" | "callable" | "re.search" | "re.match" | "re.fullmatch", _:
            return conditions.about(object())
        case "dataclasses.field", _:
            factory = args.keywords.get("default_factory")
            return m.call(factory, Arguments(site)) if factory else args.keywords.get("default", data())
        case "bool", [value]:
            return conditions.as_value(conditions.truth(m, value))
        case "exec", [_] if not m.frame.scope.parent:  # as when a file of settings is run over the defaults
            for variable, value in list(m.frame.scope.cells.items()):
                if isinstance(value, Const) and variable != "__name__":
                    m.state.set(m.frame.scope.cells, variable, data())
            return NONE
        case "typing.cast", [_, value]:
            return value
        case "sys.exit" | "exit" | "quit", _:
            return NEVER
        case "contextlib.nullcontext", _:
            return Manager(value=given[0] if given else NONE)
        case "contextlib.suppress", _:
            return Manager(suppresses=True)
        case managers.STACK, []:
            return Obj(Source.BUILT, type=name)
        case "functools.partial", [function, *bound]:
            return Partial(function, tuple(bound), tuple(args.keywords.items()))
        case "copy.deepcopy" | "copy.copy", [Map() as value]:
            return Map(containers.entries(m, value), value.why, value.is_record)
        case "open" | "pathlib.Path" | "os.path.abspath", [Const(str()) as path, *_]:
            return path  # enough to find a configuration file by
        case "open" | "pathlib.Path" | "os.path.abspath", [Obj() as path, *_] if configured.is_setting(path):
            return path
        case "os.path.join", [*folders, Const(str()) as path]:
            if all(isinstance(folder, Const) for folder in folders):
                return Const(
                    "/".join(str(part.value) for part in given if isinstance(part, Const)), path.site
                )
            return containers.in_unknown_folder(path)
        case "os.getenv" | "os.environ.get", [Const(str() as variable), *_]:
            return data().part(variable)
        case "os.getenv" | "os.environ.get", _:
            return data()
        case "types.SimpleNamespace" | "argparse.Namespace", []:
            return Map(Cells(args.keywords.items()), is_record=True)
    return reflection.call(m, name, args) or functional.call(m, name, args) or _iteration(m, name, args)


def _iteration(m: Machine, name: str, args: Arguments) -> Value | None:
    def each(iterable: Value) -> tuple[Value, ...]:
        generators.note_reading(m, iterable)
        return containers.iterate(m, iterable).values

    match name, args.positional:
        case "list" | "tuple" | "set", parts if not args.spread:
            containers.consume(m, parts[0] if parts else NONE, args.site)
            return containers.concatenate(m, parts)
        case "itertools.chain", parts if not args.spread:
            return replace(containers.concatenate(m, parts), lazy=args.site)
        case "iter" | "sorted" | "reversed", [iterable, *_]:
            return sequence(each(iterable), exact=False)
        case "dict" | "collections.OrderedDict", [] if not args.values:
            return registries.empty_dict(m)
        case "dict" | "collections.OrderedDict", sources:
            mapping = Map(containers.entries(m, sources[0]) if sources else Cells())
            mapping.cells.update([*args.keywords.items(), *([(REST, args.spread)] if args.spread else [])])
            return mapping
        case "collections.defaultdict", [factory]:
            return Map(Cells([(REST, m.call(factory, Arguments(args.site)))]))
        case "zip", [] if args.spread:
            column = sequence((item for row in each(args.spread) for item in each(row)), exact=False)
            return sequence([column], exact=False)
        case "next", [iterable, *_]:
            return containers.picked(join_all(each(iterable)))
        case "enumerate", [iterable, *_]:
            return sequence((sequence([data(), value]) for value in each(iterable)), exact=False)
        case "zip", iterables if not args.spread:
            for iterable in iterables:
                generators.note_reading(m, iterable)
            columns = [containers.iterate(m, iterable) for iterable in iterables]
            if all(column.exact for column in columns):
                return sequence(map(sequence, zip(*(column.values for column in columns), strict=False)))
            return sequence([sequence(join_all(column.values) for column in columns)], exact=False)
        case "map", [function, iterable]:
            values = (containers.entering_loop(m, value) for value in each(iterable))
            return sequence([m.call(function, Arguments(args.site, [v])) for v in values], exact=False)
        case "filter", [function, iterable]:
            kept = (_passing(m, function, containers.entering_loop(m, v), args) for v in each(iterable))
            return sequence([value for value in kept if value], exact=False, lazy=args.site)
    return None


def _passing(m: Machine, predicate: Value, value: Value, args: Arguments) -> Value | None:
    test = conditions.truth(m, m.call(predicate, Arguments(args.site, [value])))
    if not isinstance(test, Cond):
        return value if test else None
    before, m.path = m.path, m.path | test.if_true
    value = containers.settled(m, value)
    m.path = before
    return value
