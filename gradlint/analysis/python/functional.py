"""`namedtuple`, `reduce` and the operators as functions."""

from __future__ import annotations

from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.values import Const, Partial, Ref, Seq, Value
from gradlint.analysis.python import containers
from gradlint.analysis.python.machine import Arguments, Machine

MAKE_TUPLE = "collections.namedtuple.__new__"  # it is given the names of the fields first


def call(m: Machine, name: str, args: Arguments) -> Value | None:
    match name, args.positional:
        case "collections.namedtuple", [_, fields] if names := _names(fields):
            return Partial(Ref(MAKE_TUPLE), (sequence(map(Const, names)),), ())
        case _, [fields, *given] if name == MAKE_TUPLE:
            names = _names(fields)
            values = dict(zip(names, given, strict=False)) | args.keywords
            return _named_tuple(names, values) if values.keys() == set(names) else None
        case "functools.reduce", [function, Seq() as listed, *first] if listed.items.values:
            containers.consume(m, listed, args.site)
            total, *others = [*first, *listed.items.values * (1 if listed.items.exact else 2)]
            for each in others:
                total = m.call(function, Arguments(args.site, [total, each]))
            return total
        case "operator.add", [left, right] if not (isinstance(left, Seq) or isinstance(right, Seq)):
            return m.libraries.operate(m, "add", [left, right], args.site)
    return None


def _names(fields: Value) -> list[str]:
    """None unless all are known."""
    if isinstance(fields, Const) and isinstance(fields.value, str):
        return fields.value.replace(",", " ").split()
    listed = fields.items.values if isinstance(fields, Seq) and fields.items.exact else ()
    names = [str(each.value) for each in listed if isinstance(each, Const)]
    return names if len(names) == len(listed) else []


def _named_tuple(names: list[str], values: dict[str, Value]) -> Seq:
    made = sequence(values[each] for each in names)
    made.cells.update(values.items())
    return made
