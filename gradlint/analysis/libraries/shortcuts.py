"""Library calls that stand for a few lines of plain torch, such as timm's factories and its scaler."""

from __future__ import annotations

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.joins import join_all, sequence, unwrapped
from gradlint.analysis.domain.marks import By, Listed, Loaded, Trainable, Unscaled
from gradlint.analysis.domain.values import (
    NONE,
    REST,
    Cells,
    Const,
    Map,
    Obj,
    Param,
    Ref,
    Seq,
    Source,
    Value,
    data,
    options,
    unknown,
)
from gradlint.analysis.libraries import autograd, freezing, optimizers
from gradlint.analysis.libraries.effects import LibraryCall, effect, when
from gradlint.analysis.python import conditions
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.syntax import tree

OPTIMIZER, SCALER = "torch.optim.Optimizer", "torch.amp.GradScaler"
CLIP = Ref("torch.nn.utils.clip_grad_value_")  # the kind that is right on a shard too

# Optimizers


@effect("optimizer-factory")
def _optimizer_factory(m: Machine, call: LibraryCall) -> Value:
    """It takes a model, or what an optimizer takes."""

    def held(given: Value) -> Value:
        if not (isinstance(given, Obj) and given.is_module):
            return given
        if call.is_set("grouper"):
            return m.call(call.value("grouper"), Arguments(call.site, [given]))
        return _trainable(m, given, call.site)

    optimizer = Obj(Source.BUILT, type=OPTIMIZER, site=call.site)
    optimizers.hold(m, optimizer, join_all(map(held, options(unwrapped(call.value("model"))))), call.site)
    return optimizer


@effect("parameter-groups")
def _parameter_groups(m: Machine, call: LibraryCall) -> Value | None:
    groups = [
        Map(Cells([(optimizers.PARAMS, _trainable(m, model, call.site)), (REST, data())]))
        for model in call.objects("model")
    ]
    return sequence(groups, exact=False) if groups else None


def _trainable(m: Machine, model: Obj, site: tree.Node) -> Seq:
    """As `[p for p in model.parameters() if p.requires_grad]`."""
    model.is_module, identity = True, object()
    m.record(Listed(site, m.path), model)
    passed = frozenset({(paths.Guard(identity, "requires_grad"), True)})
    return sequence([Param(model, "", site, identity, m.path, passed)], exact=False)


@effect("backward-and-step")
def _backward_and_step(m: Machine, call: LibraryCall) -> Value:
    def clip() -> None:
        m.record(Unscaled(call.site, m.path))
        m.call(CLIP, Arguments(call.site, [call.value("parameters"), call.value("limit")]))

    def update() -> None:
        when(m, conditions.truth(m, call.given("limit") or NONE), clip)
        m.method(scaler, "step", Arguments(call.site, [call.value("optimizer")]))
        m.method(scaler, "update", Arguments(call.site))

    scaler = Obj(Source.BUILT, type=SCALER)
    loss = m.method(scaler, "scale", Arguments(call.site, [call.value("loss")]))
    autograd.called_backward(m, loss, call.fact, call.args)
    updates = call.given("updates") or (data() if call.args.spread else Const(True))
    when(m, conditions.truth(m, updates), update)
    return NONE


# Models


@effect("set-parts")
def _set_parts(m: Machine, call: LibraryCall) -> Value:
    """It freezes or thaws the submodules that it is given the names of, or with no name the whole model."""
    trains, given = "thaws" in call.fact.traits, call.given("parts") or Const("")
    is_listed = isinstance(given, Seq) and given.items.exact
    names = (given.items.values or [Const("")]) if isinstance(given, Seq) and is_listed else [given]
    for model in call.objects("model"):
        model.is_module = True
        for name in names:
            if isinstance(name, Const) and (part := _submodule(m, model, str(name.value), call.site)):
                freezing.set_trainable(m, part, Const(trains), call.site)
            else:
                m.mark(model, Trainable(call.site, m.path, trains, whole=False))
    return NONE


def _submodule(m: Machine, model: Obj, path: str, site: tree.Node) -> Obj | None:
    for label in filter(None, path.split(".")):
        held = structure.contents(model)
        if held or label.isdigit():
            is_counted = not isinstance(held, Seq) or held.items.exact
            found: Value | None = dict(structure.children(model)).get(label) if is_counted else None
        else:
            found = m.read(model, label, site)
        if not isinstance(found, Obj):
            return None
        model = found.wraps or found
    return model


@effect("quantize")
def _quantize(m: Machine, call: LibraryCall) -> Value:
    """Its configuration tells whether the new weights are frozen. Biases and norms stay as they are."""
    configurations = options(call.value("config"))
    freezes = all(
        isinstance(each, Obj) and facts.has_trait(each.type, "freezes-weights") for each in configurations
    )
    for model in call.objects("model"):
        model.is_module = True
        m.mark(model, Trainable(call.site, m.path, False if freezes else None, whole=False, by=By.LIBRARY))
    return NONE


@effect("load-into")
def _load_into(m: Machine, call: LibraryCall) -> Value:
    """It loads a checkpoint into a model, or into those of a dict."""
    is_exact = call.flag("strict", default=True) is True
    for each in structure.modules_in(call.value("model")):
        m.record(Loaded(call.site, m.path, is_exact, may_fail=bool(m.frame.tries)), each)
    return unknown()
