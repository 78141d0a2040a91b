"""A language model's token embeddings: whether its output layer shares them, and what resizing replaces."""

from __future__ import annotations

from gradlint.core import facts
from gradlint.core.events import Certainty
from gradlint.flow import models, sharding
from gradlint.flow.effects import Call, effect
from gradlint.flow.machine import Machine
from gradlint.flow.marks import Replaced
from gradlint.flow.values import NONE, Const, Obj, Source, Value, data

CONFIGURATION = object()  # on a model


@effect("model-settings")
def _settings(m: Machine, call: Call) -> Value:
    """The flag is kept as the attribute that it is, so that a later assignment counts."""
    settings = Obj(Source.COMPUTED, type=call.name)
    default = data() if call.args.spread else Const("ties" in call.fact.traits)
    is_known = not {"ties", "unties"}.isdisjoint(call.fact.traits)
    if flag := call.given("tied") or (default if is_known else None):
        settings.attrs[_flag()] = flag
    return settings


def configure(model: Obj, call: Call) -> None:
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
    root = models.lineage(one)[0]
    labels = {each.label.removeprefix("()") for each in (one, other)}
    is_pair = all(labels & facts.words(end) for end in ("token-embeddings", "token-head"))
    return is_tied(root) if is_pair else True


@effect("resize")
def _resize(m: Machine, call: Call) -> Value:
    model = call.receiver
    model.is_module = True
    if any(each != NONE for each in call.args.values):  # with no size it only looks them up
        m.record(Replaced(call.site, m.path, "resize", certainty=_replaces(m, call)), model)
    return models.some_submodule(model)


def _replaces(m: Machine, call: Call) -> Certainty | None:
    """The embeddings keep their parameter, so only an output layer with one of its own gets a new one."""
    model = call.receiver
    if "replaces-embeddings" in call.fact.traits or sharding.is_partitioned(m, model):
        return Certainty.SOMETIMES
    if facts.has_trait(model.type, "predicts-no-tokens") or is_tied(model):
        return None
    return Certainty.UNSETTLED if is_tied(model) is None else Certainty.SOMETIMES
