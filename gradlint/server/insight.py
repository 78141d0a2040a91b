"""What the analysis knows of a tensor, a module or an optimizer at one place in the source."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache, reduce
from itertools import islice
from operator import and_, or_
from pathlib import Path

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.history import History
from gradlint.analysis.domain.marks import Adopted, BackwardPass, By, Mode, Optimizes, Replaced, Trainable
from gradlint.analysis.domain.values import NONE, Cut, Mark, Node, Obj, Param, Source, Tensor, Value, options
from gradlint.analysis.driver.index import Unit
from gradlint.checks.queries import graph
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.optimizers import Holds, is_filtered
from gradlint.checks.queries.training import Training
from gradlint.core.events import Certainty, CutKind
from gradlint.core.finding import Span
from gradlint.lint.session import Session
from gradlint.server import sightings
from gradlint.server.messages import Remark
from gradlint.server.sightings import Sighting

MOST_RUNS = 4  # the file's own, and those of its callers
MOST_SIGHTINGS = 30  # in one unit
MOST_REMARKS = 8
MOST_NAMES = 5
CUTS = {
    CutKind.NO_GRAD: "cut, with gradients switched off",
    CutKind.GENERATE: "cut by generation",
    CutKind.NO_DERIVATIVE: "cut by an operation with no derivative",
    CutKind.SAMPLE: "cut by sampling",
}


def remarks(session: Session, word: Span) -> list[Remark]:
    """What holds at each sighting is sure. A function alone counts only where no caller is in sight."""
    file = Path(word.filename)
    function = next((sightings.function_around(word, index) for _, index in session.runs_of(file, None)), "")
    alone: list[list[Remark]] = []
    called: list[list[Remark]] = []
    for task, index in islice(session.runs_of(file, (word.filename, function)), MOST_RUNS):

        def tell(history: History, unit: Unit, seen: list[Sighting]) -> None:
            training = Training(history, index, task.file, task.script, has_doubts=False)  # noqa: B023
            told = alone if function and unit.name == function else called
            for each in seen[:MOST_SIGHTINGS]:
                values = (value for value in options(each.value) if value != NONE)
                told += [list(_of_value(training, value, each.moment)) for value in values]

        sightings.watch(task, index, word, function, tell)
    accounts = called if any(called) else alone
    distinct = dict.fromkeys(remark._replace(is_sure=True) for account in accounts for remark in account)
    merged = (each._replace(is_sure=all(each in account for account in accounts)) for each in distinct)
    return list(islice(merged, MOST_REMARKS))


def _of_value(t: Training, value: Value, now: Mark) -> Iterable[Remark]:
    if isinstance(value, Param):
        return _of_module(t, value.owner, now) if value.name or not value.owner.is_module else ()
    if isinstance(value, Obj) and (t.settings(value) or value in t.stepping):
        return _of_optimizer(t, value)
    if isinstance(value, Obj) and (value.is_module or t.near(Trainable, value)) and not _is_a_result(value):
        return _of_module(t, value.wraps or value, now)
    if isinstance(value, Tensor) and value.cuts and not (value.node and graph.boundary(value.node)):
        says = CUTS[CutKind.GENERATE]
        return [Remark(says, each.site.span(), each.recognised and each.sure) for each in value.cuts]
    return _of_tensor(t, value.node, now) if isinstance(value, (Tensor, Obj)) and value.node else ()


def _is_a_result(value: Obj) -> bool:
    return bool(value.node) and not any(each.is_module for each in structure.lineage(value))


def _of_tensor(t: Training, node: Node, now: Mark) -> Iterator[Remark]:
    attached = t.attached(node)
    yield from _cuts(t, node, now)
    layers = [each for each in attached if each.effect in ("layer", "weight", "leaf")]
    freezes = {each.source: t.freeze(each.source, each) for each in layers if each.source}
    if reached := [module for module, freeze in freezes.items() if not freeze]:
        yield Remark(f"attached to {_names(t, reached)}")
    for freeze in dict.fromkeys(filter(None, freezes.values())):
        frozen = (module for module in freezes if freezes[module] is freeze)
        yield Remark(f"computed with {_names(t, frozen)}, frozen", freeze.site.span())
    later = (each for each in t.history.after(BackwardPass, now.time) if may(each, now))
    backward = next((each for each in later if node in t.attached(each.loss)), None)
    if backward and any(t.may_require_grad(each, now) for each in attached):
        yield Remark("back-propagated", backward.site.span())


def _cuts(t: Training, node: Node, now: Mark) -> Iterator[Remark]:
    """Those that keep a gradient from something."""

    @cache
    def may_have_no_graph(each: Node) -> bool:
        if each.cut or t.may_require_grad(each, now):
            return bool(each.cut)
        return (any if each.effect == "join" else all)(map(may_have_no_graph, each.inputs))

    @cache
    def on_every_path(each: Node) -> frozenset[Cut]:
        if each.cut or not each.inputs:
            return frozenset(filter(None, [each.cut]))
        return reduce(and_ if each.effect == "join" else or_, map(on_every_path, each.inputs))

    for each in graph.boundary(node):
        if (cut := each.cut) and (each is node or any(earlier.source for earlier in graph.behind(each))):
            says = CUTS.get(cut.kind, "cut")
            is_sure = cut in on_every_path(node) and cut.certainty is Certainty.ALWAYS
            yield Remark(
                says if may_have_no_graph(node) else f"a part of it is {says}", cut.site.span(), is_sure
            )


def _of_module(t: Training, module: Obj, now: Mark) -> Iterator[Remark]:
    yield from _freezes(t, module, now)
    modes = [each for each in t.on(Mode, module) if each.time < now.time and may(each, now)]
    if (mode := max(modes, key=lambda each: each.time, default=None)) and mode.evaluates:
        yield Remark("put in eval mode", mode.site.span(), must(mode, now))
    for setting in t.history.every(Optimizes):
        if may(setting, now) and (says := _membership(t, module, setting)):
            yield Remark(f"{says} the optimizer made", t.settings(setting.optimizer)[0].site.span())
    if t.optimizers and t.is_whole_program and t.is_fresh(module) and not t.held(module, t.optimizers):
        yield Remark("in no optimizer")


def _freezes(t: Training, module: Obj, now: Mark) -> Iterator[Remark]:
    """Those of the module and its parts that hold now, and those that are to come."""
    related = [
        (mark, target)
        for mark, target in t.history.targets(Trainable)
        if target in t.above(module) or module in t.above(target)
        if may(mark, now) and _picks(mark, module) is not False
    ]
    if freeze := t.freeze(module, now):
        yield Remark("frozen", freeze.site.span())
    for mark, target in related:
        since = (other for other, holder in related if other.whole and holder in t.above(target))
        is_undone = any(mark.time < other.time < now.time and must(other, now) for other in since)
        is_later = mark.time > now.time
        if mark.value is not None and not is_undone and (is_later or not freeze):
            yield Remark(_setting(t, mark, target, module, is_later), mark.site.span(), must(mark, now))


def _picks(mark: Trainable, module: Obj) -> bool | None:
    """Whether its test of names takes all of the module, or none of it. Else None."""
    return mark.selection.picks(module) if mark.selection and not mark.selection.is_default else None


def _setting(t: Training, mark: Trainable, target: Obj, module: Obj, is_later: bool) -> str:
    """Such as "frozen", or "its part `encoder` is later partly unfrozen"."""
    says = "unfrozen" if mark.value else "frozen"
    if mark.by is By.INJECTION:
        says += " but for its adapters"
    elif not (mark.whole or _picks(mark, module)):
        says = f"partly {says}"
    says = f"later {says}" if is_later else says
    if target in t.above(module):
        return says
    return f"its part {name} is {says}" if (name := t.name(target))[0] == "`" else f"a part of it is {says}"


def _membership(t: Training, module: Obj, setting: Optimizes) -> str:
    """Either "in", "partly in" or nothing. An optimizer holds only what there was when it was given."""
    given = [
        each for each in setting.parameters if each.owner in t.above(module) or module in t.above(each.owner)
    ]
    holds = t.holds(setting.optimizer, module) if given else Holds.NO
    is_built_later = module.source is Source.BUILT and not module.parent and module.born > setting.time
    takes_only_trainable = all(map(is_filtered, given))
    if holds < Holds.SOME or is_built_later or (takes_only_trainable and t.freeze(module, setting)):
        return ""
    changes = (
        *t.history.targets_after(Replaced, setting.time),
        *t.history.targets_after(Adopted, setting.time),
    )
    is_changed = any(module in t.above(target) for _, target in changes)
    is_thinned = takes_only_trainable and t.may_be_frozen(module)
    return "in" if holds is Holds.ALL and not (is_changed or is_thinned) else "partly in"


def _of_optimizer(t: Training, optimizer: Obj) -> Iterator[Remark]:
    if owners := [each.owner for setting in t.settings(optimizer) for each in setting.parameters]:
        yield Remark(f"holds parameters of {_names(t, owners)}")
    yield from (Remark("stepped", step.site.span()) for step in t.steps(optimizer)[:1])


def _names(t: Training, modules: Iterable[Obj]) -> str:
    names = list(dict.fromkeys(map(t.name, modules)))
    more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
    return ", ".join(names[:MOST_NAMES]) + more
