"""What `isinstance` says of a value."""

from __future__ import annotations

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.paths import Path
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.values import (
    NONE,
    Class,
    Const,
    Either,
    Grad,
    Map,
    Obj,
    Ref,
    Seq,
    Source,
    Tensor,
    Value,
    options,
)
from gradlint.analysis.python import conditions
from gradlint.analysis.python.machine import Machine

CONTAINER_TYPES = frozenset(Ref(f"builtins.{name}") for name in ("list", "tuple", "dict", "set"))


def test(m: Machine, value: Value, kind: Value) -> Value:
    kinds = kind.items.values if isinstance(kind, Seq) and kind.items.exact else (kind,)
    _note_what_is_expected(m, value, kind)
    if isinstance(value, Grad):
        return conditions.has_grad(value.parameter)
    if isinstance(value, Either):
        return conditions.narrowed(value, ("isinstance", value, kind), lambda each: _answer(m, each, kinds))
    if (answer := _answer(m, value, kinds)) is not None:
        return Const(answer)
    return conditions.about(("isinstance", object() if isinstance(value, Tensor) else value, kind))


def learn(m: Machine, assumed: Path) -> None:
    """The program raises unless these hold. That tells a module's class as well as an annotation does."""
    for claim, truth in assumed:
        match claim:
            case ("isinstance", Obj(source=Source.GIVEN, cls=None, type="") as value, Class() as cls) if (
                truth
            ):
                if m.libraries.is_module(cls.type) and not (value.parent or value.parts):
                    value.source, value.cls, value.type, value.is_module = (
                        Source.COMPUTED,
                        cls,
                        cls.type,
                        True,
                    )


def _note_what_is_expected(m: Machine, value: Value, kind: Value) -> None:
    """The question shows what an unknown may be."""
    names = [each.name for each in flattened([kind]) if isinstance(each, Ref)]
    for unknown in (each for each in options(value) if isinstance(each, Obj) and not each.cls):
        if isinstance(kind, Ref) and m.libraries.is_module(kind.name):
            unknown.attrs[structure.MAY_BE_A_MODULE] = NONE
        if any(map(m.libraries.is_tensor, names)):
            unknown.attrs[structure.MAY_BE_A_TENSOR] = NONE


def _answer(m: Machine, value: Value, kinds: tuple[Value, ...]) -> bool | None:
    asks_for_tensors = all(isinstance(each, Ref) and m.libraries.is_tensor(each.name) for each in kinds)
    if isinstance(value, (Seq, Map)):
        is_an_iterator = isinstance(value, Seq) and value.lazy
        return False if asks_for_tensors or (is_an_iterator and {*kinds} <= CONTAINER_TYPES) else None
    if not isinstance(value, Obj):
        return None
    # An unknown that was used as a module on one branch may be a tensor on another.
    if asks_for_tensors and value.is_module and (value.cls or value.source in (Source.BUILT, Source.LOADED)):
        return False
    if value.wraps:
        return any(isinstance(each, Ref) and _last(each.name) == _last(value.type) for each in kinds) or None
    if value.cls and any(each in (value.cls, *value.cls.ancestors) for each in kinds):
        return True
    return False if _has_a_known_class(value) and all(isinstance(each, Class) for each in kinds) else None


def _has_a_known_class(value: Obj) -> bool:
    """Well enough to say that it is of none of the project's other classes."""
    if value.source is not Source.BUILT:
        return False
    return (
        not (value.cls.type or value.cls.is_foreign) if value.cls else bool(value.type and not value.parent)
    )


def _last(qualified: str) -> str:
    return qualified.rpartition(".")[2]
