"""Modules that get a gradient, and are in no optimizer."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.marks import (
    BackwardPass,
    By,
    Called,
    Copied,
    GradRead,
    Loaded,
    Optimizes,
    Stepped,
    Stored,
    Trainable,
    Written,
    Zeroed,
)
from gradlint.analysis.domain.summary import TRAINS, Does
from gradlint.analysis.domain.values import Obj
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import graph, updates
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.core import facts
from gradlint.core.events import Site
from gradlint.syntax import tree

MAY_TRAIN_OR_FREEZE = TRAINS | Does.TRAINER | Does.FREEZE | Does.OVERWRITE | Does.UNKNOWN | Does.BUILD


def faults(t: Training) -> Iterator[Fault]:
    if t.is_whole_program or (_has_its_own_optimizers(t) and not _is_a_forward(t)):
        for backward in t.passes:
            if not backward.is_partial:
                yield from _left_out(t, backward)


def _is_a_forward(t: Training) -> bool:
    """Then its steps are inner ones, and the module's caller trains the rest."""
    function, holder = t.history.function, t.history.instance
    return bool(function and function.name == "forward" and holder and holder.is_module)


def _has_its_own_optimizers(t: Training) -> bool:
    """Whether the unit, or the object whose method it is, makes all its optimizers in sight."""
    if not t.optimizers or t.history.hides(TRAINS | Does.TRAINER):
        return False
    made = [t.settings(each) for each in t.optimizers]
    is_known = all(made) and not any(setting.is_open for each in made for setting in each)
    return is_known and not any(Does.OPTIMIZE in does for _, does in _methods_left(t))


def _methods_left(t: Training) -> Iterator[tuple[tree.FunctionDef, Does]]:
    """Those that have run neither in this call nor to make the object."""
    return (each for each in updates.methods_not_run(t) if each[0] not in t.history.set_up)


def _may_be_set_up_elsewhere(t: Training, module: Obj) -> bool:
    """Whether a method that has not run may load or freeze it."""
    if t.is_whole_program or not t.history.instance:
        return False
    names = {
        name
        for name, each in t.history.instance.attrs.items()
        if not {*t.above(module)}.isdisjoint(structure.modules_in(each))
    }
    takes_care = (
        method
        for method, does in _methods_left(t)
        if Does.FREEZE in does or (Does.WEIGHTS in does and not (_only_saves(method) or _resumes(t, method)))
    )
    return not names or any(method.has(frozenset(map(str, names))) for method in takes_care)


def _resumes(t: Training, method: tree.FunctionDef) -> bool:
    """Whether it loads what surely trains too, and so restores a checkpoint and no pretrained part."""
    attributes = t.history.instance.attrs.items() if t.history.instance else ()
    trained = (
        str(name)
        for name, value in attributes
        for each in structure.modules_in(value)
        if each in t.optimizers or _is_all_held(t, each)
    )
    return method.has(frozenset(trained)) and not method.has(facts.words("parameters"))


def _is_all_held(t: Training, module: Obj) -> bool:
    """Even if the groups divide it by name."""
    return any(
        each.owner is module for one in t.optimizers for made in t.settings(one) for each in made.parameters
    )


def _only_saves(method: tree.FunctionDef) -> bool:
    return method.has(facts.words("state")) and not method.has(facts.words("load-weights", "parameters"))


def _left_out(t: Training, backward: BackwardPass) -> Iterator[Fault]:
    # The same line may serve another branch's optimizer too.
    consumers = [each for each in t.consumers(backward) if t.may_exist(each, backward)]
    for chosen in _alternatives(t, consumers) if consumers else ():
        yield from _left_out_by(
            t, backward, chosen, [*chosen, *(o for o in t.optimizers if o not in consumers)]
        )


def _alternatives(t: Training, optimizers: list[Obj]) -> list[list[Obj]]:
    """Each by itself, if a setting chooses one of them."""
    if not all(map(t.settings, optimizers)):
        return [optimizers]
    by_site: dict[Site, list[Obj]] = {}  # a loop may make each again
    for each in optimizers:
        by_site.setdefault(t.settings(each)[0].site, []).append(each)
    made = [t.settings(first)[0] for first, *_ in by_site.values()]
    return [optimizers] if any(may(*pair) for pair in combinations(made, 2)) else [*by_site.values()]


def _left_out_by(
    t: Training, backward: BackwardPass, consumers: list[Obj], optimizers: list[Obj]
) -> Iterator[Fault]:
    """The consumers apply this pass, and are among the optimizers of the run."""
    used = [
        node.source for node in graph.predictions(backward.loss) if node.source and node.effect != "given"
    ]
    attached = t.sources(backward.loss)
    idle = [each for each in consumers if not any(t.holds(each, source) for source in attached)]
    in_containers = {
        module for mark in t.history.every(Stored) for module in structure.modules_in(mark.value)
    }
    # Where only an input is optimized, as in style transfer, the network is meant to stay as it is.
    trains_layers = not all(_holds_only_inputs(each) for one in consumers for each in t.settings(one))
    for module in dict.fromkeys(used):
        if (
            module not in attached
            or not module.is_module
            or t.held(module, optimizers)
            or (
                t.may_be_frozen(module)
                and not (_is_thawed(t, module, backward) or _has_new_adapters(t, module))
            )
        ):
            continue
        if t.held(module, t.optimizers) and not _is_used_whichever_is_chosen(
            t, module, backward, consumers[0]
        ):
            continue
        if not t.is_in_sight(module, fears=MAY_TRAIN_OR_FREEZE) or _may_be_updated_by_hand(t, module):
            continue
        if _may_be_set_up_elsewhere(t, module) or _is_of_a_branch_with_none(t, module, backward, consumers):
            continue
        if _is_probed(t, module, backward, trains_nothing=len(idle) == len(consumers)):
            continue
        made = t.settings((idle or consumers)[0])[0]
        copies = [each for each in t.on(Copied, module) if t.held(each.original, idle) >= Holds.SOME]
        if copies:
            way = (made.site, "the optimizer holds the original"), (backward.site, backward.says)
            yield fault("copy", copies[0].site, SOMETIMES, *way)
        elif (
            len(idle) == len(consumers)
            and not t.reads_tensor_gradients
            and not _is_hidden_from(t, module, idle)
            and (t.is_fresh(module) or not graph.boundary(backward.loss))
        ):
            yield fault(
                "wrong",
                made.site,
                SOMETIMES,
                (backward.site, backward.says),
                what=_outermost(t, module, optimizers)[0],
            )
        elif (
            trains_layers
            and (t.is_fresh(module) or _has_new_adapters(t, module))
            and in_containers.isdisjoint(t.above(module))
            and _is_kept(t, module, backward)
        ):
            name, place = _outermost(t, module, optimizers)
            yield fault(
                "missing",
                made.site,
                SOMETIMES,
                (place.site, "made here"),
                (backward.site, backward.says),
                what=name,
            )


def _is_of_a_branch_with_none(t: Training, module: Obj, backward: BackwardPass, consumers: list[Obj]) -> bool:
    """One branch makes a model and its optimizers. A later one makes only a model, and cannot train."""
    made = [setting for each in consumers for setting in t.settings(each)]
    if any(must(each, backward) or each.time > module.born for each in made):
        return False
    return any(t.held(each, consumers) for each in t.sources(backward.loss))


def _holds_only_inputs(setting: Optimizes) -> bool:
    """Tensors, or parameters of no module."""
    owners = (each.owner for each in setting.parameters)
    is_loose = all(each.type == structure.PARAMETER and not each.owners for each in owners)
    return is_loose and bool(setting.parameters or setting.tensors)


def _is_thawed(t: Training, module: Obj, backward: BackwardPass) -> bool:
    """For good and before any use, with nothing beside it that an optimizer holds."""
    last = max(t.near(Trainable, module), key=lambda each: each.time)
    if not (last.value and last.whole and must(last, backward) and last in t.on(Trainable, module)):
        return False
    thawed = next(target for mark, target in t.history.targets(Trainable) if mark is last)
    is_early = not t.history.between(Called, 0, last.time)
    return is_early and not t.held(thawed, t.optimizers)


def _has_new_adapters(t: Training, module: Obj) -> bool:
    """That it has got them is the last that has happened to its weights."""
    changes = [*t.near(Trainable, module), *t.near(Loaded, module), *t.near(Written, module)]
    last = max(changes, key=lambda each: each.time, default=None)
    return isinstance(last, Trainable) and last.by is By.INJECTION and last in t.on(Trainable, module)


def _is_used_whichever_is_chosen(t: Training, module: Obj, backward: BackwardPass, chosen: Obj) -> bool:
    """Else the same setting may choose the model too."""
    given = backward.path | t.settings(chosen)[0].path | {(paths.TRAINING, True)}
    return any(each.source is module and each.path <= given for each in t.attached(backward.loss))


def _is_hidden_from(t: Training, module: Obj, optimizers: list[Obj]) -> bool:
    """They were given the right model, which keeps it in a plain container. That has a rule of its own."""
    return any(
        t.held(holder, optimizers) and not {*t.above(module)}.isdisjoint(structure.modules_in(mark.value))
        for mark, holder in t.history.targets(Stored)
    )


def _may_be_updated_by_hand(t: Training, module: Obj) -> bool:
    """Code that goes over the gradients of a whole model, and writes no weight, logs or averages them."""
    reads = [target for _, target in t.history.targets(GradRead) if t.overlap(target, module)]
    is_written = any(not each.is_random for each in t.near(Written, module))
    return any(is_written or not t.held(each, t.optimizers) for each in reads)


def _is_probed(t: Training, module: Obj, backward: BackwardPass, trains_nothing: bool) -> bool:
    """Whether the pass goes through the module only for the gradient of an input or an activation."""
    reads = [each for each in t.history.between(GradRead, backward.time, float("inf")) if each.result]
    attached = t.attached(backward.loss)
    if not (any(each.node in (None, *attached) for each in reads) or t.uses("hooks-gradients")):
        return False
    if trains_nothing:  # then another pass must serve the optimizer
        return any(t.held(each, t.optimizers) for other in t.passes for each in t.sources(other.loss))
    step = next(iter(t.history.between(Stepped, backward.time, float("inf"))), backward)
    zeroes = t.history.between(Zeroed, backward.time, step.time)
    return any(each.subject in t.above(module) for each in zeroes)


def _is_kept(t: Training, module: Obj, backward: BackwardPass) -> bool:
    """What is made anew at each step, or a parameter that nothing registers, has a rule of its own."""
    this = t.history.round_of(backward.time)
    is_converted = any(
        module in t.sources(getattr(mark.value, "node", None)) for mark in t.history.every(Stored)
    )
    is_made_anew = (this and module.born in this) or any(
        t.is_made_for(c, module) for c in t.on(Called, module)
    )
    return not (is_made_anew or is_converted)


def _outermost(t: Training, module: Obj, optimizers: list[Obj]) -> tuple[str, Obj]:
    found = [each for each in t.above(module) if each.is_module and not t.held(each, optimizers)]
    largest = found[-1] if found else module
    return t.name(largest), largest
