"""The training loop of the Trainer in transformers, and of those that derive from it."""

from __future__ import annotations

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.joins import join_all, sequence, unwrapped
from gradlint.analysis.domain.marks import (
    BackwardPass,
    BadHook,
    Checkpointed,
    Dated,
    Exposed,
    HandedOver,
    Mode,
    NotReentrant,
    Optimizes,
    Setup,
    Stepped,
    Zeroed,
)
from gradlint.analysis.domain.structure import carried, flattened
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import (
    NONE,
    Class,
    Const,
    Func,
    Obj,
    Param,
    Partial,
    Source,
    Value,
    data,
    options,
)
from gradlint.analysis.libraries import (
    adapters,
    autograd,
    checkpointing,
    dispatch,
    frameworks,
    kinds,
    zero_stage,
)
from gradlint.analysis.libraries.effects import LibraryCall, constructor, effect
from gradlint.analysis.python import conditions, containers, members
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.core.events import Site
from gradlint.syntax import tree

LOSS_FUNCTION = object()
OBJECTIVE = object()  # a loss that runs the model itself, or one for each data set


@constructor("trainer")
def _trainer(m: Machine, call: LibraryCall) -> None:
    fact, trainer, args = call.fact, call.receiver, call.args
    model, settings = unwrapped(call.given("model") or NONE), call.given("args") or data()
    if model == NONE and isinstance(maker := call.given("maker"), Func):
        model = unwrapped(m.call(maker, Arguments(args.site, spread=data())))
    if trainer.type.startswith("transformers.") and facts.keywords("reentrant-by-default") & {*args.keywords}:
        m.record(Dated(args.site, m.path))
    if not any(isinstance(option, Obj) for option in options(model)):
        model = Obj()
    for module in options(model):
        if isinstance(module, Obj):
            module.is_module = True
    if (config := call.given("adapter") or NONE) != NONE or (args.spread and "adapter" in fact.roles):
        adapters.inject(m, model, config, args.site)
    given = [each for each in flattened([call.given("optimizers") or NONE]) if isinstance(each, Obj)]
    for each in given:
        m.record(HandedOver(args.site, m.path), each)
    m.state.set(
        trainer.attrs,
        frameworks.OPTIMIZERS,
        sequence(each for each in given if kinds.is_optimizer(each)),
    )
    accelerator = Obj(Source.BUILT, type="accelerate.Accelerator")
    known = [each for each in options(settings) if isinstance(each, Obj)]
    setups = [setup for each in known for setup in m.marks(each, Setup)]
    if not any(each.source is Source.BUILT for each in known):
        setups = setups or zero_stage.from_launch(m, args.site, "accelerate", "--deepspeed")
    for setup in setups:
        m.mark(accelerator, setup)
    held = {"model": model, "model_wrapped": model, "args": settings, "accelerator": accelerator}
    extras = {
        LOSS_FUNCTION: args.at(fact.places("loss")) or NONE,
        OBJECTIVE: args.at(fact.places("objective")) or NONE,
        frameworks.CALLBACKS: args.at(fact.places("callbacks")) or NONE,
    }
    for key, value in (*held.items(), *extras.items()):
        m.state.set(trainer.attrs, key, value)


@effect("add-callback")
def _add_callback(m: Machine, call: LibraryCall) -> Value:
    trainer, added = call.receiver, sequence(call.args.values)
    m.state.set(
        trainer.attrs,
        frameworks.CALLBACKS,
        containers.concatenate(m, [trainer.attrs.get(frameworks.CALLBACKS, NONE), added]),
    )
    return NONE


@effect("train")
def _train(m: Machine, call: LibraryCall) -> Value:
    trainer, site = call.receiver, call.site
    frameworks.start_engine(m, trainer, site)
    model = frameworks.model_of(m, trainer, site)
    modules = [each for each in options(model) if isinstance(each, Obj)]
    for settings in options(trainer.attrs.get("args", NONE)):
        # The trainers of other libraries hook the inputs themselves.
        if isinstance(settings, Obj) and trainer.type.startswith("transformers."):
            for module in modules:
                _start_checkpointing(m, module, settings, trainer.site or site)
    if isinstance(members.own(m, trainer, "create_optimizer", site), Func):
        m.method(trainer, "create_optimizer", Arguments(site))
    given = flattened([trainer.attrs.get(frameworks.OPTIMIZERS, NONE)])
    optimizer = next((each for each in given if isinstance(each, Obj)), None)
    if optimizer is None:
        optimizer = Obj(Source.BUILT, site=site)
        everything = tuple(Param(module, "", site, object(), picked=True) for module in modules)
        m.record(Optimizes(site, m.path, optimizer, everything, (), (), _may_hold_more(trainer, modules)))
    for module in modules:
        m.mark(module, Mode(site, m.path))
    frameworks.call_back(m, trainer, model, site, before="forward")
    step_once(m, trainer, Arguments(site, [model, data()]))
    frameworks.call_back(m, trainer, model, site, before="step")
    m.record(Stepped(site, m.path, optimizer))
    frameworks.call_back(m, trainer, model, site, before="zero")
    m.record(Zeroed(site, m.path, optimizer, "Trainer clears the gradients before it calls this hook"))
    frameworks.call_back(m, trainer, model, site, before="")
    return data()


def _start_checkpointing(m: Machine, model: Obj, settings: Obj, site: Site) -> None:
    """With no launch in sight, a script that tests the flag is taken to be run with it too."""
    if zero_stage.CHECKPOINTING in settings.attrs:
        checkpointing.switch_on(m, model, settings.attrs[zero_stage.CHECKPOINTING], settings.site or site)
        return
    fact = facts.for_call("transformers.TrainingArguments")
    assert fact
    flags, choices = (
        set(map(str, fact.places(role))) for role in ("checkpointing", "checkpointing-settings")
    )
    is_arranged = bool(m.commands) or any(
        m.marks(model, kind) for kind in (Checkpointed, NotReentrant, Exposed)
    )
    if is_arranged or settings.source is Source.BUILT or (flags | choices) & settings.attrs.keys():
        return
    for flag in flags & settings.parts.keys():
        before, is_on = m.path, conditions.about(settings.parts[flag]).if_true
        if not (paths.contradicts(is_on, before) or choices & settings.parts.keys()):
            m.path = before | is_on
            checkpointing.switch_on(m, model, NONE, site)
            m.path = before


def _may_hold_more(trainer: Obj, models: list[Obj]) -> bool:
    """Trainer's own optimizer holds the model alone, and no layer that a subclass keeps beside it."""
    if not (trainer.cls and trainer.type.startswith("transformers.") and len(models) == 1):
        return True
    names = [*trainer.attrs, *(name for each in (trainer.cls, *trainer.cls.ancestors) for name in each.cells)]
    has_callbacks = any(each != NONE for each in flattened([trainer.attrs.get(frameworks.CALLBACKS, NONE)]))
    return (
        has_callbacks
        or "optimizer" in trainer.parts
        or any("optimizer" in n for n in names if isinstance(n, str))
    )


def step_once(m: Machine, trainer: Obj, args: Arguments) -> None:
    own, marks = members.own(m, trainer, "training_step", args.site), len(m.history.every(BackwardPass))
    m.history.begin_repeated_call()
    result = m.method(trainer, "training_step", args)
    if (
        isinstance(own, Func)
        and len(m.history.every(BackwardPass)) == marks
        and not m.history.hides(Does.BACKWARD)
    ):
        is_loss = any(each.is_loss or each.scalar for each in carried([result]))
        if is_loss and not any("backward" in word for word in own.node.words) and m.last_return:
            m.record(BadHook(m.last_return, m.path, "no-backward"))


@effect("training-step")
def _training_step(m: Machine, call: LibraryCall) -> Value:
    """Trainer's own `training_step`."""
    trainer, args = call.receiver, call.args
    model = args.values[0] if args.values else frameworks.model_of(m, trainer, args.site)
    loss = m.method(trainer, "compute_loss", Arguments(args.site, [model, data()]))
    site, says = args.site, "Trainer back-propagates the model's loss"
    if isinstance(members.own(m, trainer, "compute_loss", site), Func) and m.last_return:
        site, says = m.last_return, "returned from `compute_loss`, which Trainer back-propagates"
    autograd.backward(m, loss, site, says, by="accelerate")
    return data()


@effect("compute-loss")
def _compute_loss(m: Machine, call: LibraryCall) -> Value:
    """Trainer's own `compute_loss`."""
    trainer, args = call.receiver, call.args
    model = args.values[0] if args.values else frameworks.model_of(m, trainer, args.site)
    if objectives := [each for each in flattened([trainer.attrs.get(OBJECTIVE, NONE)]) if each != NONE]:
        return join_all(_objective(m, each, model, args.site) for each in objectives)
    outputs = m.call(model, Arguments(args.site, spread=data()))
    if isinstance(function := trainer.attrs.get(LOSS_FUNCTION), Func):
        loss = m.call(function, Arguments(args.site, [outputs, data()]))
    else:
        loss = frameworks.loss_in(m, outputs, args.site)
    wants_outputs = args.positional[2] if len(args.positional) > 2 else args.keywords.get("return_outputs")
    return sequence([loss, outputs]) if wants_outputs == Const(True) else loss


def _objective(m: Machine, objective: Value, model: Value, site: tree.Node) -> Value:
    """It may be a function that makes the loss of the model. One of unknown make is taken to run that."""
    if isinstance(objective, (Func, Class, Partial)):
        objective = m.call(objective, Arguments(site, [model]))
    if isinstance(objective, Obj) and objective.is_module:
        return m.call(objective, Arguments(site, [data(), data()]))
    return m.call(model, Arguments(site, [data()]))


@frameworks.runs("training-step")
def _own_training_step(m: Machine, trainer: Obj, method: Func, args: Arguments) -> None:
    step_once(m, trainer, args)


@frameworks.runs("compute-loss")
def _own_compute_loss(m: Machine, trainer: Obj, method: Func, args: Arguments) -> None:
    dispatch.method(m, trainer, "training_step", args)
