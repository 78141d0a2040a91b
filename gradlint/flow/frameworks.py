"""Frameworks that own the training loop, and call the user's methods from it."""

from __future__ import annotations

from gradlint.core import facts
from gradlint.core.facts import Fact
from gradlint.flow import (
    calls,
    library,
    lightning,
    members,
    models,
    tensors,
    trainers,
)
from gradlint.flow.joins import join_all
from gradlint.flow.machine import Arguments, Machine
from gradlint.flow.values import NONE, Func, Map, Obj, Seq, Value, data, options, unknown
from gradlint.syntax import tree

TRAINER = "transformers.Trainer"
HOOKS = ("training-step", "compute-loss", "loss-hook", "evaluation-hook", "callback")
CALLBACKS = object()
OPTIMIZERS = object()


def hook(holder: Obj, name: str) -> Fact | None:
    """The fact by which a framework calls this method."""
    fact = facts.for_call(f"{type_of(holder)}.{name}")
    return fact if fact and fact.effect in HOOKS else None


def type_of(holder: Obj) -> str:
    """Other libraries' trainers derive from the one in transformers."""
    return TRAINER if models.effect_of(holder.type) == "trainer" else holder.type


def loss_in(m: Machine, outputs: Value, site: tree.Node) -> Value:
    """The loss in what a model or hook returns: the value itself, its "loss", or its first item."""
    found: list[Value] = []
    for option in options(outputs):
        if isinstance(option, Map):
            found.append(option.cells.get("loss") or unknown())
        elif isinstance(option, Seq):
            found.append(option.items.values[0] if option.items.exact and option.items.values else unknown())
        elif isinstance(option, Obj):
            found.append(members.read(m, option, "loss", site))
        elif option != NONE:
            found.append(option)
    return join_all(found)


def call_back(m: Machine, holder: Obj, model: Value, site: tree.Node, before: str) -> None:
    """Run the hooks of a trainer or module, and of its callbacks, that come before a part of the step."""
    for each in tensors.flattened([holder, holder.attrs.get(CALLBACKS, NONE)]):
        for name in sorted(facts.words("callback")):
            fact = hook(each, name) if isinstance(each, Obj) else None
            if isinstance(each, Obj) and fact and fact.traits == ([f"before-{before}"] if before else []):
                run_hook(m, each, name, site, model=model)


def run_hook(m: Machine, holder: Obj, name: str, site: tree.Node, model: Value | None = None) -> None:
    """Call a method as its framework does, and treat its result as the framework does."""
    fact, method = hook(holder, name), members.own(m, holder, name, site)
    if not (fact and isinstance(method, Func)):
        return
    received = [(model or model_of(m, holder, site)) if kind == "model" else data() for kind in fact.receives]
    keywords = {"model": model} if model and "model" not in fact.receives else {}
    args = Arguments(site, received, keywords, spread=None if received else Obj())
    if fact.effect == "compute-loss":
        library.method(m, holder, "training_step", args)
    elif fact.effect == "training-step":
        trainers.step_once(m, holder, args)
    elif fact.effect == "loss-hook":
        lightning.training_step(m, holder, method, args)
    elif fact.effect == "evaluation-hook":
        lightning.evaluate(m, holder, method, args)
    else:
        calls.call(m, method, args)


def model_of(m: Machine, trainer: Obj, site: tree.Node) -> Value:
    model = members.read(m, trainer, "model", site)
    if isinstance(model, Obj):
        model.is_module = True
    return model
