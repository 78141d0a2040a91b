"""Lightning's training and evaluation loops."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.marks import (
    BackwardPass,
    BadHook,
    Called,
    Exposed,
    GradCall,
    HandedOver,
    Mode,
    Stepped,
)
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.summary import ANYTHING, TRAINS
from gradlint.analysis.domain.values import (
    NONE,
    REST,
    Const,
    Cut,
    Func,
    Map,
    Obj,
    Seq,
    Value,
    data,
    options,
    unknown,
)
from gradlint.analysis.libraries import autograd, exposure, frameworks, kinds, manual_steps, strategies
from gradlint.analysis.libraries.effects import LibraryCall, constructor, effect
from gradlint.analysis.python import members
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.core.events import Certainty, CutKind

AUTO = Const("auto")
INFERENCE_MODE = object()  # on a trainer: how surely it evaluates so


@constructor("fitter")
def _fitter(m: Machine, call: LibraryCall) -> None:
    call.receiver.attrs[frameworks.CALLBACKS] = call.given("callbacks") or NONE
    strategies.choose(m, call.receiver, call.given("strategy") or NONE, call.site)
    if call.flag("inference", default=True) and (certainty := _keeps_inference_mode(m, call)):
        call.receiver.attrs[INFERENCE_MODE] = Const(certainty)


def _keeps_inference_mode(m: Machine, call: LibraryCall) -> Certainty | None:
    """Lightning takes `no_grad` instead under FSDP, on XLA, and between processes that talk by gloo."""
    strategy, device, count = (call.given(role) or AUTO for role in ("strategy", "accelerator", "devices"))
    exceptions = facts.words("avoids-inference-mode")
    strategies, devices = ({_name(each) for each in options(value)} for value in (strategy, device))
    is_parallel = strategy != AUTO or count not in (AUTO, Const(1))
    if strategies <= exceptions or devices <= exceptions or (devices == {"cpu"} and is_parallel):
        return None
    is_open = "" in strategies | devices or ("cpu" in devices and is_parallel)
    is_named = exceptions & (strategies | devices) or m.file_has(["gloo"])
    return Certainty.UNSETTLED if is_open or is_named else Certainty.ALWAYS


def _name(choice: Value) -> str:
    """Of a strategy or accelerator, or of its class; empty if it is not known."""
    if isinstance(choice, Const):
        return str(choice.value)
    return choice.type.rpartition(".")[2] if isinstance(choice, Obj) and facts.is_library(choice.type) else ""


@effect("fit")
def _fit(m: Machine, call: LibraryCall) -> Value:
    for module in call.objects("model"):
        m.mark(module, Mode(call.site, m.path))
        strategies.hand_on(m, call.receiver, module, call.site)
        m.state.set(module.attrs, frameworks.CALLBACKS, call.receiver.attrs.get(frameworks.CALLBACKS, NONE))
        for callback in flattened([module.attrs[frameworks.CALLBACKS]]):
            if isinstance(callback, Obj) and facts.has_trait(callback.type, "changes-optimizers"):
                exposure.hand_over(m, [module], call.site, ANYTHING)
        for name in sorted(facts.words("loss-hook", "evaluation-hook")):
            if frameworks.hook(module, name) and name.startswith(("training", "validation")):
                frameworks.run_hook(m, module, name, call.site)
        strategies.start(m, module)
    return data()


@effect("evaluate")
def _evaluate(m: Machine, call: LibraryCall) -> Value:
    """Outside `fit`, the hooks run in inference mode, which `enable_grad` does not lift."""
    stage, site = call.name.replace("validate", "validation"), call.site
    says = "Lightning runs this in inference mode; pass `inference_mode=False` to its Trainer"
    certainty = getattr(call.receiver.attrs.get(INFERENCE_MODE), "value", None)
    if not certainty or "no-inference" in call.fact.traits:
        return data()
    cut = Cut(CutKind.NO_GRAD, site, True, says, certainty)
    for module in call.objects("model"):
        callbacks = flattened([call.receiver.attrs[frameworks.CALLBACKS]])
        hooks: list[tuple[Obj, str, list[Value]]] = [
            (module, f"{stage}_step", []),
            (module, f"on_{stage}_epoch_end", []),
        ]
        hooks += [
            (each, f"on_{stage}_epoch_end", [data(), module]) for each in callbacks if isinstance(each, Obj)
        ]
        with m.under(replace(m.ambient, off=cut)):
            for holder, name, given in hooks:
                if isinstance(method := members.own(m, holder, name, site), Func):
                    strategies.call_step(m, module, method, Arguments(site, list(given), spread=data()))
    return data()


@effect("optimizers")
def _optimizers(m: Machine, call: LibraryCall) -> Value:
    held = call.receiver.attrs.get(frameworks.OPTIMIZERS)
    if not (isinstance(held, Seq) and held.items.values):
        return unknown()
    return held.items.values[0] if len(held.items.values) == 1 else held


@frameworks.runs("evaluation-hook")
def _evaluation_step(m: Machine, module: Obj, method: Func, args: Arguments) -> None:
    """It runs in eval mode. Gradients are off, unless another hook switches them back on."""
    cut = Cut(CutKind.NO_GRAD, method.node, says=f"Lightning runs `{method.node.name}` with gradients off")
    is_on = manual_steps.a_hook_mentions(module, facts.words("grad-on"))
    m.record(Mode(method.node, m.path, evaluates=True), module)
    with nullcontext() if is_on else m.under(replace(m.ambient, off=cut)):
        strategies.call_step(m, module, method, args)
    m.record(Mode(method.node, m.path), module)


@frameworks.runs("loss-hook")
def _training_step(m: Machine, module: Obj, method: Func, args: Arguments) -> None:
    site = args.site
    configure = members.own(m, module, "configure_optimizers", site)
    made = m.call(configure, Arguments(site)) if configure else NONE
    held = _optimizers_in(made)
    m.state.set(module.attrs, frameworks.OPTIMIZERS, sequence(dict.fromkeys(_in_order(made) or ())))
    strategies.start(m, module)
    frameworks.call_back(m, module, module, site, before="forward")
    automatic = members.own(m, module, "automatic_optimization", site) or Const(True)
    if automatic == Const(True):
        _automatic_step(m, module, method, args, held, has_none=bool(configure) and made == NONE)
    else:
        manual_steps.run(m, module, method, args, held if automatic == Const(False) else [])
    if automatic == Const(False):
        manual_steps.note_idle_schedulers(m, module, made)
    if strategies.is_sharded(module):
        frameworks.call_back(m, module, module, site, before="next")


def _optimizers_in(value: Value) -> list[Obj]:
    return [each for each in flattened([value]) if isinstance(each, Obj) and kinds.is_optimizer(each)]


def _in_order(made: Value) -> list[Value] | None:
    """One value for each place in the list of optimizers. None if branches make different lists."""
    if not isinstance(made, (Seq, Map)):
        is_one_place = all(not isinstance(each, (Seq, Map)) for each in options(made))
        return [] if not _optimizers_in(made) else [made] if is_one_place else None
    parts = [_in_order(each) for each in structure.inside(made)]
    return None if None in parts else [each for part in parts for each in part or ()]


def _automatic_step(
    m: Machine, module: Obj, method: Func, args: Arguments, held: list[Obj], has_none: bool
) -> None:
    site = args.site
    m.history.begin_repeated_call()
    before = len(m.history)
    result = strategies.call_step(m, module, method, args)
    done = m.history.kinds(before)
    lacks_key = isinstance(result, Map) and not {"loss", REST} & result.cells.keys()
    if (result == NONE or lacks_key) and Called in done:
        trains_itself = done & {BackwardPass, GradCall, Stepped} or m.history.hides(TRAINS)
        trains_itself = trains_itself or method.node.has(
            facts.words("backward", "optimizers", without="steps")
        )
        is_finished_later = bool(method.owner and method.owner.defines("training_step_end"))
        if not (has_none or trains_itself or is_finished_later):
            last = m.last_return if lacks_key and m.last_return else method.node.body[-1]
            is_sure = lacks_key or done.isdisjoint({Exposed, HandedOver})  # code out of sight may train it
            m.record(BadHook(last, m.path, "no-loss", is_sure=is_sure))
    elif m.last_return:
        says = f"returned from `{method.node.name}`, which Lightning back-propagates"
        autograd.backward(m, frameworks.loss_in(m, result, site), m.last_return, says, by="framework")
        frameworks.call_back(m, module, module, site, before="step")
        for optimizer in held:
            m.record(Stepped(site, m.path, optimizer))
