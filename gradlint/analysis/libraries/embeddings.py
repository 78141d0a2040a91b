"""A language model's token embeddings: whether its output layer shares them, and what resizing replaces."""

from __future__ import annotations

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.values import Const, Obj, Source, Value, data
from gradlint.analysis.libraries.effects import LibraryCall, effect
from gradlint.analysis.python.machine import Machine
from gradlint.core import facts

CONFIGURATION = object()  # on a model


@effect("model-settings")
def _settings(m: Machine, call: LibraryCall) -> Value:
    """The flag is kept as the attribute that it is, so that a later assignment counts."""
    settings = Obj(Source.COMPUTED, type=call.name)
    default = data() if call.args.spread else Const("ties" in call.fact.traits)
    is_known = not {"ties", "unties"}.isdisjoint(call.fact.traits)
    if flag := call.given("tied") or (default if is_known else None):
        settings.attrs[_flag()] = flag
    return settings


def configure(model: Obj, call: LibraryCall) -> None:
    """A loader takes the flag itself, or a configuration that has it."""
    if flag := call.args.keywords.get(_flag()):
        model.attrs[CONFIGURATION] = settings = Obj()
        settings.attrs[_flag()] = flag
    elif given := [each for each in call.args.values if isinstance(each, Obj) and _flag() in each.attrs]:
        model.attrs[CONFIGURATION] = given[0]


def _flag() -> str:
    return str(facts.with_effect("model-settings")[-1].roles["tied"][0])


def is_tied(module: Obj) -> bool | None:
    """None where a checkpoint decides."""
    settings = module.attrs.get(CONFIGURATION)
    flag = settings.attrs.get(_flag()) if isinstance(settings, Obj) else None
    return bool(flag.value) if isinstance(flag, Const) else None


def are_tied(one: Obj, other: Obj) -> bool | None:
    """Whether two ways into a model lead to one weight; true of any pair but its embeddings and its head."""
    root = structure.lineage(one)[0]
    labels = {each.label.removeprefix("()") for each in (one, other)}
    is_pair = all(labels & facts.words(end) for end in ("token-embeddings", "token-head"))
    return is_tied(root) if is_pair else True
