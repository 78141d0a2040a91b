"""Frameworks that own the training loop, and call the user's methods from it."""

from __future__ import annotations

from dataclasses import replace

from gradlint.core import facts
from gradlint.core.facts import Fact
from gradlint.flow import adapters, calls, containers, losses, members, models, sharding
from gradlint.flow.machine import Arguments, Machine
from gradlint.flow.values import (
    NONE,
    Const,
    Func,
    Map,
    Obj,
    Seq,
    Source,
    Value,
    data,
    join_all,
    options,
    unknown,
)
from gradlint.syntax import tree

TRAINER = "transformers.Trainer"
HOOKS = ("training-step", "compute-loss", "loss-hook", "evaluation-hook", "callback")
LOSS_FUNCTION = object()
CALLBACKS = object()


def hook(holder: Obj, name: str) -> Fact | None:
    """The fact by which a framework calls this method."""
    fact = facts.for_call(f"{type_of(holder)}.{name}")
    return fact if fact and fact.effect in HOOKS else None


def type_of(holder: Obj) -> str:
    """Other libraries' trainers derive from the one in transformers."""
    return TRAINER if models.effect_of(holder.type) == "trainer" else holder.type


def set_up_trainer(m: Machine, fact: Fact, trainer: Obj, args: Arguments) -> None:
    model, settings = args.role(fact, "model"), args.role(fact, "args") or data()
    if model is None or not any(isinstance(option, Obj) for option in options(model)):
        model = Obj()
    for module in options(model):
        if isinstance(module, Obj):
            module.is_module = True
    if (config := args.role(fact, "adapter")) and models.effect_of(getattr(config, "type", "")):
        adapters.inject(m, model, config, args.site)
    accelerator = Obj(Source.BUILT, type="accelerate.Accelerator")
    known = [each for each in options(settings) if isinstance(each, Obj)]
    setups = [setup for each in known for setup in m.marks(each, sharding.Setup)]
    if not any(each.source is Source.BUILT for each in known):
        setups = setups or sharding.from_launch(m, args.site, "accelerate", "--deepspeed")
    for setup in setups:
        m.mark(accelerator, setup)
    held = {"model": model, "model_wrapped": model, "args": settings, "accelerator": accelerator}
    extras = {LOSS_FUNCTION: args.role(fact, "loss") or NONE, CALLBACKS: args.role(fact, "callbacks") or NONE}
    for key, value in (*held.items(), *extras.items()):
        m.state.set(trainer.attrs, key, value)


def add_callbacks(m: Machine, trainer: Obj, added: Seq) -> Value:
    m.state.set(
        trainer.attrs, CALLBACKS, containers.concatenate(m, [trainer.attrs.get(CALLBACKS, NONE), added])
    )
    return NONE


def start_engine(m: Machine, trainer: Obj, site: tree.Node) -> None:
    if isinstance(accelerator := trainer.attrs.get("accelerator"), Obj):
        sharding.wrap_in_engine(m, _model(m, trainer, site), m.marks(accelerator, sharding.Setup), site)


def train(m: Machine, trainer: Obj, site: tree.Node) -> Value:
    start_engine(m, trainer, site)
    model = _model(m, trainer, site)
    calls.method(m, trainer, "training_step", Arguments(site, [model, data()]))
    for listed in containers.iterate(m, trainer.attrs.get(CALLBACKS, NONE)).values:
        for callback in options(listed):
            for name in sorted(facts.words("callback")):
                if isinstance(callback, Obj) and hook(callback, name):
                    run_hook(m, callback, name, site, model=model)
    return data()


def training_step(m: Machine, trainer: Obj, args: Arguments) -> Value:
    """Trainer's own `training_step`."""
    model = args.values[0] if args.values else _model(m, trainer, args.site)
    loss = calls.method(m, trainer, "compute_loss", Arguments(args.site, [model, data()]))
    site, says = args.site, "Trainer back-propagates the model's loss"
    if isinstance(members.own(m, trainer, "compute_loss", site), Func) and m.last_return:
        site, says = m.last_return, "returned from `compute_loss`, which Trainer back-propagates"
    losses.backward(m, loss, site, says, by_accelerate=True)
    return data()


def compute_loss(m: Machine, trainer: Obj, args: Arguments) -> Value:
    """Trainer's own `compute_loss`."""
    model = args.values[0] if args.values else _model(m, trainer, args.site)
    outputs = calls.call(m, model, Arguments(args.site, spread=data()))
    if isinstance(function := trainer.attrs.get(LOSS_FUNCTION), Func):
        loss = calls.call(m, function, Arguments(args.site, [outputs, data()]))
    else:
        loss = loss_in(m, outputs, args.site)
    wants_outputs = args.positional[2] if len(args.positional) > 2 else args.keywords.get("return_outputs")
    return Seq.of([loss, outputs]) if wants_outputs == Const(True) else loss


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


def fit(m: Machine, model: Value, site: tree.Node) -> Value:
    for module in options(model):
        for name in facts.words("loss-hook"):
            if isinstance(module, Obj) and hook(module, name):
                run_hook(m, module, name, site)
    return data()


def run_hook(m: Machine, holder: Obj, name: str, site: tree.Node, **keywords: Value) -> None:
    """Call a method as its framework does, and treat its result as the framework does."""
    fact, method = hook(holder, name), members.own(m, holder, name, site)
    if not (fact and method):
        return
    received = [_model(m, holder, site) if kind == "model" else data() for kind in fact.receives]
    args = Arguments(site, received, keywords, spread=None if received else Obj())
    if fact.effect == "compute-loss":
        training_step(m, holder, args)
    elif fact.effect == "evaluation-hook":
        with m.under(replace(m.ambient, grad=False)):
            calls.call(m, method, args)
    else:
        result = calls.call(m, method, args)
        is_manual = members.own(m, holder, "automatic_optimization", site) not in (None, Const(True))
        if fact.effect == "loss-hook" and not is_manual and m.last_return:
            says = f"returned from `{name}`, which Lightning back-propagates"
            losses.backward(m, loss_in(m, result, site), m.last_return, says)


def _model(m: Machine, trainer: Obj, site: tree.Node) -> Value:
    model = members.read(m, trainer, "model", site)
    if isinstance(model, Obj):
        model.is_module = True
    return model
