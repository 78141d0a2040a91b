"""GL304: a layer or parameter is kept where its module does not register it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import (
    Called,
    Copied,
    Differentiation,
    HandedOver,
    Listed,
    Loaded,
    Reshaped,
    Stored,
    Trainable,
    Written,
)
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Obj, Seq, Source, Tensor, Value, options
from gradlint.analysis.libraries import building, signs
from gradlint.checks.faults import SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries import bare_tensors, readers
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check
from gradlint.core import facts
from gradlint.syntax import outline, tree

TAKES_CARE = Does.PARAMETERS | Does.FREEZE | Does.OPTIMIZE


@check(
    "GL304",
    Need(Does.COLLECT, Does.BUILD),
    Need(Does.GIVEN_OBJECTS, only_in="__init__"),
    Need(Does.FREEZE, only_in="__init__"),
)
def unregistered_parameter(t: Training) -> Iterator[Fault]:
    yield from (replace(each, unless=ANYTHING) for each in bare_tensors.unregistered(t))
    told = set()
    for stored, holder in _stored(t):
        if isinstance(stored.value, Tensor):
            sources = t.sources(stored.value.node)
            parameters = (each for each in sources if each.type == structure.PARAMETER)
            message, kept = "converted", [each for each in parameters if not _is_empty(each)]
        else:
            message, kept = "container", list(structure.modules_in(stored.value))
        for module in kept:
            is_new = module.born > holder.born or _is_a_given_layer(stored, module)
            is_new = is_new or (message == "container" and _is_one_of_a_stack(t, stored))
            if is_new and not module.owners and _is_lost(t, stored, holder, module):
                if message == "converted" and module in told:
                    break  # this is only computed from it
                told.add(module)
                is_used = _is_seen_in_use(t, holder, stored.name)
                is_used = is_used or (message == "converted" and not _is_read_to_build(holder, stored.name))
                is_in_doubt = stored.may_be_a_module or _may_learn_by_hand(holder, module)
                certainty = SOMETIMES if is_used and not is_in_doubt else UNSETTLED
                found = fault(message, stored.site, certainty, (module.site, "made here"), name=stored.name)
                # A caller may optimize the layers of a list, but not a tensor that is no leaf.
                unless = ANYTHING if message == "container" else Does.NOTHING
                yield replace(found, is_clear_cut=_is_a_list_of_layers(stored.value), unless=unless)
                break


def _stored(t: Training) -> Iterator[tuple[Stored, Obj]]:
    """A tensor in a new list counts as if it were the attribute itself."""
    for stored, holder in t.history.targets(Stored):
        yield stored, holder
        for each in stored.value.items.values if isinstance(stored.value, Seq) else ():
            if isinstance(each, Tensor) and each.node and each.node.effect == "convert":
                yield replace(stored, value=each), holder


def _may_learn_by_hand(holder: Obj, module: Obj) -> bool:
    """As by a Hebbian rule, which adds to a tensor's `.data` and needs no optimizer."""
    methods = {each for part in (holder, *structure.below(module)) for each in structure.methods(part)}
    for node in tree.descend([each.body for each in methods if each.name != "__init__"]):
        match node:
            case tree.Operation("add_" | "sub_", [tree.Attribute(name="data"), _]):
                return True
    return False


def _is_empty(parameter: Obj) -> bool:
    """Such a one only keeps track of the device."""
    match parameter.site:
        case tree.Call(positional=[tree.Call(called="empty" | "zeros", positional=[tree.Literal(0)]), *_]):
            return True
    return False


def _is_lost(t: Training, stored: Stored, holder: Obj, module: Obj) -> bool:
    """Whether it has weights that are meant to train, and that nothing freezes or optimizes."""
    layers = [
        layer
        for layer in structure.below(module)
        if _is_meant_to_train(t, stored, layer)
        and not [*t.on(Listed, layer), *t.on(Trainable, layer)]
        and t.held(layer, t.optimizers) <= Holds.MAYBE
    ]
    shown = t.on(HandedOver if _is_a_given_layer(stored, module) else t.exposure, module)
    if not layers or any(getattr(each, "may_do", ANYTHING) & TAKES_CARE for each in shown):
        return False
    if any(
        getattr(n, "name", "") == stored.name
        for each in t.on(Reshaped, holder)
        for n in tree.descend(each.site)
    ):
        return False  # its items are registered one by one
    if any(holder in part.owners and part.parent for part in structure.below(module)):
        return False  # or their weights are
    methods = structure.methods(holder)
    using = [each for each in methods if stored.name in each.words and not _has_built(t, each, stored)]
    if any(each.name == "__setattr__" for each in methods) or any(
        _hands_out(each, stored.name) or each.has(facts.words("register")) for each in using
    ):
        return False
    is_replaced = any(each.name == "forward" and stored.name + outline.SET in each.words for each in using)
    if is_replaced and all(each.type == structure.PARAMETER for each in layers):
        return False  # they only hold the place of inputs or results
    users = [signs.of_words({*each.words} - {"requires_grad"}) for each in using]  # set, not only read
    if isinstance(stored.value, Tensor):
        return not any(does & (Does.FREEZE | Does.OPTIMIZE) for does in users)
    if any(does & TAKES_CARE and Does.SUM not in does for does in users):  # a penalty only reads them
        return False
    if (t.passes or not t.history.is_script) and any(t.on(Called, each) for each in layers):
        return any(
            each in t.sources(mark.loss) for mark in t.history.every(Differentiation) for each in layers
        )
    return (
        any(Does.GRAD_MODE not in does for does in users)
        if users
        else readers.may_be_read(t, holder, stored.name)
    )


def _has_built(t: Training, method: tree.FunctionDef, stored: Stored) -> bool:
    """Then all else that it does to the attribute is in the history."""
    is_followed = method in t.history.visits and not t.history.visits[method].is_cut_short
    sets_it = method.name != "forward" and stored.name + outline.SET in method.words
    return method.name == "__init__" or (is_followed and sets_it and not _hands_out(method, stored.name))


def _is_seen_in_use(t: Training, holder: Obj, name: str) -> bool:
    """What only a constructor reads may be a leftover, which no loss needs."""
    methods = structure.methods(holder)
    later = {word for each in methods if each.name != "__init__" for word in each.words}
    helpers = {word for each in methods if _lends_itself(each) for word in each.words} - later
    outside = readers.reads_outside(t, holder, name)
    return name in later or any(getattr(top, "name", "") not in helpers for _, top, _ in outside)


def _is_read_to_build(holder: Obj, name: str) -> bool:
    """Then it may only give other parameters their first values."""
    constructors = (each for each in structure.methods(holder) if each.name == "__init__")
    return any(readers.reads_its_own(each, name) or _lends_itself(each) for each in constructors)


def _lends_itself(method: tree.FunctionDef) -> bool:
    """To a function that makes one of its attributes."""
    own = method.parameters[0].name if method.parameters else None
    made = (each.value for each in tree.descend(method.body) if isinstance(each, tree.Assign))
    given = (each for call in made if isinstance(call, tree.Call) for each in call.positional)
    return any(isinstance(each, tree.Name) and each.id == own for each in given)


def _hands_out(method: tree.FunctionDef, attribute: str) -> bool:
    """Whether it returns the attribute itself, as for an optimizer of its own.

    A property is no sign, and neither is a method that is given something to work on.
    """
    if len([each for each in method.parameters if each.default is None and not each.kind]) > 1:
        return False
    if any(getattr(each, "id", "") == "property" for each in method.decorators):
        return False
    results = (each.value for each in tree.descend(method.body) if isinstance(each, tree.Return))
    parts = [part for result in results for part in (result, *getattr(result, "items", ()))]
    return any(isinstance(each, tree.Attribute) and each.name == attribute for each in parts)


def _is_meant_to_train(t: Training, stored: Stored, layer: Obj) -> bool:
    """A single copy is often a teacher or an average, but many are the layers of a stack."""
    if isinstance(stored.value, Tensor) or t.is_fresh(layer) or _is_a_given_layer(stored, layer):
        return True
    # What is loaded or written into a model does not reach a layer that it does not register.
    is_written = not all(each.is_random for each in t.on(Written, layer))
    is_changed = is_written or any(t.on(kind, layer) for kind in (Loaded, Copied))
    if building.has_weights(layer) and layer.source is Source.BUILT and not (layer.parent or is_changed):
        return True
    originals = (mark.original for mark, copy in t.history.targets(Copied) if copy is layer)
    is_one_of_many = isinstance(stored.value, Seq) and not stored.value.items.exact
    return is_one_of_many and not t.near(Loaded, layer) and any(map(t.is_fresh, originals))


def _is_one_of_a_stack(t: Training, stored: Stored) -> bool:
    """The whole program is in sight, and lists several layers. One alone may be hidden on purpose."""
    is_many = isinstance(stored.value, Seq) and (
        not stored.value.items.exact or len(stored.value.items.values) > 1
    )
    return is_many and t.is_whole_program and bool(t.passes)


def _is_a_given_layer(stored: Stored, module: Obj) -> bool:
    """One of the caller's modules, which are gathered one by one. A single one is often hidden on purpose."""
    is_one_of_many = isinstance(stored.value, Seq) and not stored.value.items.exact
    return is_one_of_many and module.source is Source.GIVEN and structure.MAY_BE_A_MODULE in module.attrs


def _is_a_list_of_layers(value: Value) -> bool:
    return isinstance(value, Seq) and all(
        isinstance(each, Obj)
        and each.is_module
        and each.source is Source.BUILT
        and each.type != structure.PARAMETER
        for item in value.items.values
        for each in options(item)
    )
