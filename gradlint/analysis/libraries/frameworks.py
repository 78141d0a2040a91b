"""Frameworks that own the training loop, and call the user's methods from it."""

from __future__ import annotations

from collections.abc import Callable

from gradlint.analysis.domain.joins import join_all
from gradlint.analysis.domain.marks import Setup
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.values import NONE, Func, Map, Obj, Seq, Value, data, options, unknown
from gradlint.analysis.libraries import kinds, partitions
from gradlint.analysis.python import members
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.core.facts import Fact
from gradlint.syntax import tree

TRAINER = "transformers.Trainer"
HOOKS = ("training-step", "compute-loss", "loss-hook", "evaluation-hook", "callback")
CALLBACKS = object()
OPTIMIZERS = object()
HookRunner = Callable[[Machine, Obj, Func, Arguments], object]
RUNNERS: dict[str, HookRunner] = {}  # by a hook's kind: what its framework does around it


def hook(holder: Obj, name: str) -> Fact | None:
    """The fact by which a framework calls this method."""
    fact = facts.for_call(f"{type_of(holder)}.{name}")
    return fact if fact and fact.effect == "hook" else None


def type_of(holder: Obj) -> str:
    """Other libraries' trainers derive from the one in transformers."""
    return TRAINER if kinds.effect_of(holder.type) == "trainer" else holder.type


def loss_in(m: Machine, outputs: Value, site: tree.Node) -> Value:
    """The loss in what a model or hook returns: the value itself, its "loss", or its first item."""
    found: list[Value] = []
    for option in options(outputs):
        if isinstance(option, Map):
            found.append(option.cells.get("loss") or unknown())
        elif isinstance(option, Seq):
            found.append(option.items.values[0] if option.items.exact and option.items.values else unknown())
        elif isinstance(option, Obj):
            found.append(m.read(option, "loss", site))
        elif option != NONE:
            found.append(option)
    return join_all(found)


def call_back(m: Machine, holder: Obj, model: Value, site: tree.Node, before: str) -> None:
    """Run the hooks of a trainer or module, and of its callbacks, that come before a part of the step."""
    for each in flattened([holder, holder.attrs.get(CALLBACKS, NONE)]):
        for name in sorted(facts.words("callback")):
            fact = hook(each, name) if isinstance(each, Obj) else None
            if isinstance(each, Obj) and fact and fact.traits == ([f"before-{before}"] if before else []):
                run_hook(m, each, name, site, model=model)


def model_of(m: Machine, trainer: Obj, site: tree.Node) -> Value:
    model = m.read(trainer, "model", site)
    if isinstance(model, Obj):
        model.is_module = True
    return model


def run_hook(m: Machine, holder: Obj, name: str, site: tree.Node, model: Value | None = None) -> None:
    """Call a method as its framework does, and treat its result as the framework does."""
    fact, method = hook(holder, name), members.own(m, holder, name, site)
    if not (fact and isinstance(method, Func)):
        return
    received = [(model or model_of(m, holder, site)) if kind == "model" else data() for kind in fact.receives]
    keywords = {"model": model} if model and "model" not in fact.receives else {}
    args = Arguments(site, received, keywords, spread=None if received else Obj())
    if fact.kind in RUNNERS:
        RUNNERS[fact.kind](m, holder, method, args)
    else:
        m.call(method, args)


def runs(kind: str) -> Callable[[HookRunner], HookRunner]:
    return lambda runner: RUNNERS.setdefault(kind, runner)


def start_engine(m: Machine, trainer: Obj, site: tree.Node) -> None:
    if isinstance(accelerator := trainer.attrs.get("accelerator"), Obj):
        partitions.wrap_in_engine(m, model_of(m, trainer, site), m.marks(accelerator, Setup), site)
