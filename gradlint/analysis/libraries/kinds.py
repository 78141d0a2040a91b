"""What kind of thing a value is, as far as the facts tell."""

from __future__ import annotations

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Mode, Wrapped
from gradlint.analysis.domain.paths import DeepSpeedTest
from gradlint.analysis.domain.values import Cond, Either, Obj, Source, Value
from gradlint.analysis.python import conditions
from gradlint.analysis.python.machine import Machine
from gradlint.core import facts

RANK = "rank"  # the label of a value that tells the ranks apart
SCHEDULES = object()  # on a scheduler
DROPS, KEEPS_STATISTICS = object(), object()  # on a layer that does so in train mode
USED_AS_OPTIMIZER = object()  # a key among the attributes of what is stepped or cleared


def about_deepspeed() -> Cond:
    return conditions.about(DeepSpeedTest())


def about_zero3() -> Cond:
    """Where ZeRO-3 is known to be on, an ungathered weight is as wrong as anywhere."""
    return Cond(frozenset({("zero3", True)}), frozenset({(DeepSpeedTest(), False)}))


def asks_deepspeed(value: Value | None) -> bool:
    while isinstance(value, Obj):
        if facts.of_attribute(value.label) in ("asks-deepspeed", "partition-metadata"):
            return True
        value = value.parent
    if isinstance(value, Cond):
        return conditions.is_about_deepspeed(value)
    return isinstance(value, Either) and any(map(asks_deepspeed, value.options))


def effect_of(type_name: str) -> str:
    """Its fact's kind, or else its effect."""
    fact = facts.for_call(type_name) if type_name else None
    return fact.meaning if fact else ""


def is_module_type(type_name: str) -> bool:
    return effect_of(type_name) in ("module", "inject", "pretrained")


def is_pretrained(module: Obj) -> bool:
    root = structure.lineage(module)[0]
    return root.is_module and root.type.startswith("transformers.")


def is_known_module(value: Obj) -> bool:
    """A part of a library's model could be a parameter, unless the library gives a module that name."""
    root, *parts = structure.lineage(value)
    names = [each.label for each in parts if not each.label.startswith("[")]
    is_librarys = root.is_module and root.source is Source.LOADED
    return value.is_module or (is_librarys and bool(names) and names[-1] in facts.words("part"))


def learn_from_call(m: Machine, callee: Obj) -> None:
    """What is called after its `train()` or `eval()` is a module."""
    if not (callee.is_module or callee.cls or callee.type) and m.marks(callee, Mode):
        callee.is_module = True


def is_wrapped(m: Machine, module: Obj, attribute: str) -> bool:
    """Whether this attribute leads from a wrapper to the module itself."""
    by_adapter = any(attribute in fact.attributes for fact in facts.every() if fact.library == "peft")
    if by_adapter and not module.cls:
        return False  # a pretrained model has parts of the same names
    return any((mark.kind == "adapter") == by_adapter for mark in m.marks(module, Wrapped))


def may_be_same(one: Obj, other: Obj) -> bool:
    """Whether two differently reached objects may be one module, or one contain the other."""
    (root, *mine), (other_root, *theirs) = structure.lineage(one), structure.lineage(other)
    if root is not other_root:
        return any(each.source in (Source.GIVEN, Source.COMPUTED) for each in (root, other_root))
    if root.source is Source.GIVEN and not root.is_module and mine[:1] != theirs[:1]:
        return True  # two attributes of an unknown holder
    # An accessor, an unknown index or a wrapper's attribute can lead anywhere in the model.
    return any(
        each.label[:2] in ("()", "[?") or facts.of_attribute(each.label) == "unwrap" for each in mine + theirs
    )


def is_optimizer(value: Obj) -> bool:
    return effect_of(value.type) == "optimizer"


def is_scaler(value: Obj) -> bool:
    return effect_of(value.type) == "scaler"


def is_rank(value: object) -> bool:
    return isinstance(value, Obj) and (value.label == RANK or facts.of_attribute(value.label) == "rank")
