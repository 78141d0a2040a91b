"""Facts about modules: building them, looking inside, and changing their weights."""

from __future__ import annotations

from functools import partial

from gradlint.analysis.domain import configured, structure
from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.marks import Futile, Listed, Loaded, Mode, Replaced, Reshaped, Written
from gradlint.analysis.domain.names import NAME, Members, Name
from gradlint.analysis.domain.values import (
    NONE,
    Cells,
    Const,
    Graph,
    Map,
    Obj,
    Param,
    Seq,
    Source,
    Tensor,
    Value,
    data,
    options,
)
from gradlint.analysis.libraries import (
    building,
    embeddings,
    freezing,
    inventory,
    kinds,
    library_models,
    losses,
    partitions,
    tensor_api,
    tensors,
)
from gradlint.analysis.libraries.effects import LibraryCall, constructor, effect
from gradlint.analysis.python import containers, members
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.core.events import Certainty
from gradlint.syntax import tree

IMAGENET_CLASSES = 1000  # for so many, a pretrained model keeps its own head

# Building


@constructor("module")
def _module(m: Machine, call: LibraryCall) -> None:
    module = call.receiver
    module.is_module = True
    building.add_library_children(m, module, call.site)
    if call.flag("optional", default=True) is not True:
        module.attrs[building.TRIMMED] = NONE
    if call.flag("affine", default="no-affine" not in call.fact.traits) is not True:
        module.attrs[building.WEIGHTLESS] = NONE
    if call.is_set("weights"):
        m.record(Loaded(call.site, m.path), module)
    is_frozen = call.flag("frozen", default="frozen-by-default" in call.fact.traits)
    if is_frozen or (is_frozen is None and call.given("frozen")):
        freezing.set_trainable(m, module, Const(False) if is_frozen else data(), call.site)
    _note_modes(call)
    embeddings.configure(module, call)
    library_models.note_making(module, call)
    if not module.cls:  # a subclass's own parameters are whole until its `__init__` ends
        partitions.built(m, module)
    if "holds-layers" in call.fact.traits:
        _fill(m, call)
    elif "stacks-layers" in call.fact.traits:
        for layer in call.objects("layer"):
            building.attach(m, module, "layers.0", building.copy(m, layer, call.site), call.site)


def _note_modes(call: LibraryCall) -> None:
    """Whether it surely works otherwise in eval mode. A rate of dropout that a setting gives may be zero."""
    if fact := facts.property_of(call.name, "drops"):
        rate = call.for_property("drops", "rate") or Const("drops-by-default" in fact.traits)
        if isinstance(rate, Const) and rate.value and not call.args.spread:
            call.receiver.attrs[kinds.DROPS] = NONE
    elif facts.property_of(call.name, "keeps-statistics") and not call.receiver.cls:
        settings = (call.for_property("keeps-statistics", role) for role in ("tracks", "momentum"))
        if all(each is None or (isinstance(each, Const) and each.value != 0) for each in settings):
            call.receiver.attrs[kinds.KEEPS_STATISTICS] = NONE


def _fill(m: Machine, call: LibraryCall) -> None:
    module, args = call.receiver, call.args
    first = args.positional[0] if args.positional else None
    held: Value
    if isinstance(first, Map) or module.type.endswith("Dict"):
        held = Map(containers.entries(m, first) if first else Cells())
    elif module.type.endswith("List"):
        held = containers.concatenate(m, args.positional[:1])
    else:
        held = containers.concatenate(m, [sequence(args.positional), *([args.spread] if args.spread else [])])
    module.attrs[structure.CONTENTS] = held
    for value in (held, *args.values):
        building.adopt(m, module, value, call.site)


@constructor("loss-module")
def _loss_module(m: Machine, call: LibraryCall) -> None:
    if losses.reduces(call):
        call.receiver.attrs[building.REDUCES] = NONE


@constructor("stateless-module")
def _stateless_module(m: Machine, call: LibraryCall) -> None:
    _note_modes(call)
    if call.flag("in-place", default=False):
        call.receiver.attrs[building.IN_PLACE] = NONE


@effect("parameter")
def _parameter(m: Machine, call: LibraryCall) -> Value:
    """It gets a module of its own, to be frozen by itself and partitioned only with its owner."""
    holder = Obj(Source.BUILT, type=structure.PARAMETER, site=call.site, is_module=True)
    m.history.traits.add("makes-a-leaf")
    weight = Param(holder, "weight", call.site, object())
    if (wanted := call.given("trainable")) not in (None, Const(True)):
        freezing.set_trainable(m, weight, wanted or NONE, call.site)
    if tensors.node_of(m, call.given("data") or NONE, call.site):
        m.record(Loaded(call.site, m.path), holder)
    return weight


@effect("load-model")
def load_model(m: Machine, call: LibraryCall) -> Obj:
    model = Obj(Source.LOADED, type=call.name.rpartition(".")[0], site=call.site, is_module=True)
    if call.given("head"):
        model.attrs[building.NEW_HEAD] = NONE
    if call.flag("optional", default=True) is not True:
        model.attrs[building.TRIMMED] = NONE
    embeddings.configure(model, call)
    library_models.note_making(model, call)
    quantizer = call.given("quantizes")
    if not (isinstance(quantizer, Obj) and quantizer.type):
        with m.under(partitions.while_loading(m, call.site)):
            partitions.built(m, model)
    return model


@effect("pretrained")
def _pretrained(m: Machine, call: LibraryCall) -> Value:
    model = Obj(Source.LOADED, type=call.name, site=call.site, is_module=True)
    library_models.note_making(model, call)
    classes = call.given("head") or NONE
    classes = (configured.known(classes) or (classes,))[0]
    if classes not in (NONE, Const(0), Const(IMAGENET_CLASSES)) and not call.is_set("weights"):
        model.attrs[building.NEW_HEAD] = NONE
    return sequence([model, data(), data()]) if "returns-transforms" in call.fact.traits else model


@effect("register")
def _register(m: Machine, call: LibraryCall) -> Value:
    key, value = call.given("name"), call.value("value")
    if isinstance(value, Tensor) and call.name == "register_parameter":
        return NONE  # it raises, unless a conversion has given back the parameter itself
    if isinstance(held := structure.contents(call.receiver), Seq):
        containers.method(m, held, "append", Arguments(call.site, [value]))
    if isinstance(key, Const):
        members.write(m, call.receiver, str(key.value), value, call.site)
    elif any(structure.modules_in(value)):
        m.record(Reshaped(call.site, m.path), call.receiver)
    building.adopt(m, call.receiver, value, call.site)
    return NONE


# Looking inside


@effect("parameters")
def _parameters(m: Machine, call: LibraryCall) -> Value:
    module = call.receiver
    _note_empty(m, call)
    module.is_module = True
    m.record(Listed(call.site, m.path), module)
    if "picks-one" in call.fact.traits:
        return Param(module, "", call.site, object(), m.path, picked=True)
    member = Param(module, "", call.site, object(), m.path, picked=call.flag("recurse", True) is False)
    return _named(m, call, member)


@effect("submodules")
def _submodules(m: Machine, call: LibraryCall) -> Value:
    return _named(m, call, structure.some_submodule(call.receiver))


def _named(m: Machine, call: LibraryCall, member: Value) -> Seq:
    if not call.name.startswith("named_"):
        return sequence([member], exact=False, lazy=call.site)
    name = data()
    if not call.args.values:  # which change the names, or leave some out
        draw_up = partial(inventory.roster, m, call.receiver, call.name.removeprefix("named_"))
        name.attrs[NAME] = Name(Members(draw_up, member))
    return sequence([sequence([name, member])], exact=False, lazy=call.site)


@effect("visit")
def _visit(m: Machine, call: LibraryCall) -> Value | None:
    if not call.receiver.is_module:
        return None
    m.call(call.value("function"), Arguments(call.site, [structure.some_submodule(call.receiver)]))
    return call.receiver


@effect("accessor")
def _accessor(m: Machine, call: LibraryCall) -> Value:
    part = call.receiver.part(f"(){call.name}")
    call.receiver.is_module = part.is_module = True
    return part


@effect("set-mode")
def _set_mode(m: Machine, call: LibraryCall) -> Value:
    evaluates = "evaluates" in call.fact.traits or call.flag("trains", default=True) is False
    callers = tuple(each.site for each in m.frames if each.site)
    m.mark(call.receiver, Mode(call.site, m.path, evaluates, callers))
    return call.receiver


# Changing weights


@effect("set-trainable")
def _set_trainable(m: Machine, call: LibraryCall) -> Value:
    receiver = call.receiver
    if receiver.graph is not Graph.UNKNOWN:
        return tensor_api.method(m, receiver, call.name, call.args)
    _note_empty(m, call)
    freezing.set_trainable(m, receiver, call.given("trainable") or Const(True), call.site)
    if receiver.node and not receiver.is_module and call.flag("trainable", default=True):
        receiver.node = tensors.node_of(m, tensors.made_leaf(m, receiver, call.site), call.site)
    return receiver


def _note_empty(m: Machine, call: LibraryCall) -> None:
    """A layer is picked by its number, for parameters that it does not have."""
    picked = getattr(getattr(call.site, "function", None), "value", None)
    is_numbered = isinstance(picked, tree.Subscript) and isinstance(picked.index, tree.Literal)
    if (
        is_numbered
        and kinds.effect_of(call.receiver.type) == "stateless-module"
        and m.path_given(call.receiver) == m.path
    ):
        m.record(Futile(call.site, m.path, "empty", call.receiver.type.rpartition(".")[2]))


@effect("load-weights")
def _load_weights(m: Machine, call: LibraryCall) -> Value:
    is_exact = call.flag("strict", default=True) is True
    m.record(Loaded(call.site, m.path, is_exact, may_fail=bool(m.frame.tries)), call.receiver)
    if call.flag("replaces", default=False):
        m.record(Replaced(call.site, m.path, "assignment"), call.receiver)
    partitions.whole_use(m, call.receiver, "load", call.site)
    return data()


@effect("initialize-weight")
def _initialize_weight(m: Machine, call: LibraryCall) -> Value:
    target = call.args.values[0] if call.args.values else Obj()
    tensors.of(m, target, call.site)
    for owner in filter(None, map(structure.weight_owner, options(target))):
        m.record(Written(call.site, m.path, True, False, m.ambient.read_only), owner)
    return target


@effect("resize")
def _resize(m: Machine, call: LibraryCall) -> Value:
    model = call.receiver
    model.is_module = True
    if any(each != NONE for each in call.args.values):  # with no size it only looks them up
        m.record(Replaced(call.site, m.path, "resize", certainty=_replaces(m, call)), model)
    return structure.some_submodule(model)


def _replaces(m: Machine, call: LibraryCall) -> Certainty | None:
    """The embeddings keep their parameter, so only an output layer with one of its own gets a new one."""
    model = call.receiver
    if "replaces-embeddings" in call.fact.traits or partitions.is_partitioned(m, model):
        return Certainty.SOMETIMES
    if facts.has_trait(model.type, "predicts-no-tokens") or embeddings.is_tied(model):
        return None
    return Certainty.UNSETTLED if embeddings.is_tied(model) is None else Certainty.SOMETIMES
