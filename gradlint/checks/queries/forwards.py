"""A module's `forward`, judged where it stands: the loop that trains it may be in another project.

It is not judged so where a whole program with a backward pass is in sight.
"""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.marks import (
    By,
    Called,
    Constructed,
    Copied,
    Exposed,
    Forwarded,
    GradCall,
    HandedOver,
    Loaded,
    Mode,
    Returned,
    Trainable,
    Written,
)
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Mark, Node, Obj, Source
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import graph, severed_parts, twins, written
from gradlint.checks.queries.moments import must
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need
from gradlint.core.events import CutKind, Site
from gradlint.syntax import tree

NEEDS = (
    Need(anywhere=Does.CUT | Does.GRAD_MODE, only_in="forward"),
    Need(anywhere=Does.CUT | Does.DISTRIBUTE | Does.LOSS, only_in="forward"),
    Need(Does.CUT | Does.FREEZE, only_in="forward"),
    Need(anywhere=Does.LEAVE | Does.CUT, only_in="forward"),
    Need(Does.CUT | Does.FREEZE | Does.REDUCE),
    Need(Does.CUT | Does.LOSS),
    Need(Does.LOSS, Does.CUT, only_in="forward"),
    Need(Does.CUT, Does.LOSS, only_in="forward"),
)
Blame = tuple[CutKind, Fault]
EVALUATING = (paths.TRAINING, False)


def review(t: Training) -> Iterator[Blame]:
    """Where the whole program is in sight, its backward passes tell more."""
    if t.is_whole_program and t.passes:
        return
    firsts = {module.cls: (mark, module) for mark, module in reversed(t.history.targets(Forwarded))}
    for mark, module in firsts.values():
        forward = Forward(t, mark, module)
        if EVALUATING not in mark.path:
            yield from forward.dead_losses()
            yield from _rewrapped(t, mark, mark.outputs, mark.began)
            yield from forward.idle_parts()
            yield from severed_parts.of(t, mark, module)
            yield from severed_parts.drawn_codes(t, mark, module)
    for returned in t.history.every(Returned):
        if returned.loss and not returned.is_hook:
            yield from _rewrapped(t, returned, (returned.loss,), 0)


def _blame(message: str, cut: Node, *way: tuple[Site | None, str], **words: str) -> Blame:
    assert cut.cut
    switch = [(cut.cut.site, cut.cut.says)] if cut.cut.kind is CutKind.NO_GRAD else []
    certainty = paths.weakest(SOMETIMES, cut.cut.certainty)
    return cut.cut.kind, fault(message, cut.site, certainty, *switch, *way, **words)


def _may_learn(t: Training, now: Mark, nodes: list[Node]) -> bool:
    return any(node.effect != "leaf" and t.may_require_grad(node, now) for node in nodes)


def _rewrapped(t: Training, mark: Mark, outputs: tuple[Node, ...], began: int) -> Iterator[Blame]:
    """All that is returned of a loss is a new tensor. To make that require grad shows what it is for.

    Any function may return a copy for the log, or a scalar that is to be learned. A `forward` seldom does.
    """
    summands = [n for n in graph.summands(*outputs) if n.time > began and EVALUATING not in n.path]
    leaves = [each for each in summands if each.effect == "leaf" and each.inputs]
    is_forward = isinstance(mark, Forwarded)
    # Beside predictions, the loss of a `forward` is an auxiliary one. Beside a live loss, it is for the log.
    others = [each for each in summands if each.is_term] if is_forward and not leaves else outputs
    runs_no_model = all(each.effect == "given" for each in graph.behind(*outputs) if each.source)
    if not (leaves or is_forward or runs_no_model) or _may_learn(t, mark, graph.attached(*others)):
        return
    calls = t.history.every(GradCall)
    if calls or t.passes or t.history.hides(Does.BACKWARD):
        return  # the gradients may be cached, for a hook on the new tensor to pass on
    for cut in graph.boundary(*leaves) if leaves else summands:
        if not (cut.cut and cut.time > began and _may_learn(t, mark, graph.behind(cut))):
            continue
        is_a_loss = any(each.effect == "loss" for each in graph.summands(*cut.inputs))
        is_forced = is_forward and any(each.is_term and cut in graph.boundary(each) for each in leaves)
        is_forced = is_forced or (cut.name == "tensor" and _is_reduced_from_a_leaf(cut, leaves, outputs))
        is_rewrapped = cut.name == "tensor" and (
            is_forward or any(each.effect == "reduce" for each in summands)
        )
        if is_forced or (is_a_loss and (leaves or is_rewrapped)):
            way = [(each.site, "this hides the error, and trains nothing") for each in leaves[:1]]
            yield _blame("whole", cut, *way)
            return


def _is_reduced_from_a_leaf(cut: Node, leaves: list[Node], outputs: tuple[Node, ...]) -> bool:
    """Then no caller gets the new tensor, and so none can learn it."""
    is_computed = any(each.effect in ("unknown", "layer") for each in graph.attached(*cut.inputs))
    return is_computed and bool(leaves) and all(each.is_term and each not in leaves for each in outputs)


@dataclass
class Forward:
    """One call, which began with gradients on."""

    t: Training
    mark: Forwarded
    module: Obj

    def _is_own(self, node: Node) -> bool:
        return node.time > self.mark.began and EVALUATING not in node.path

    # Its losses

    def dead_losses(self) -> Iterator[Blame]:
        """A loss function runs with gradients on, and all that it is given has been cut off.

        Beside a loss that trains, such a value is as a rule only for the log.
        """
        returned = [node for node in graph.attached(*self.mark.outputs) if self._is_own(node)]
        losses = [node for node in returned if node.effect == "loss"]
        dead = {loss: cuts for loss in losses if (cuts := self._culprits(loss))}
        if not dead:
            return
        live = [node for node in returned if self._is_live_loss(node, dead)]
        blamed = set()
        for loss, cuts in dead.items():
            cuts = [cut for cut in cuts if not live or _is_a_detour(cut, live)]
            if cuts and cuts[0].cut not in blamed:
                blamed.add(cuts[0].cut)
                yield _blame("whole", _entry(cuts[0]), (loss.site, "`forward` returns this loss"))

    def _is_live_loss(self, node: Node, dead: dict[Node, list[Node]]) -> bool:
        """Whether it is a loss that may train something, and is not made of one of these."""
        attached = self.t.attached(node) if node.is_term else []
        return dead.keys().isdisjoint(attached) and _may_learn(self.t, self.mark, attached)

    def _culprits(self, loss: Node) -> list[Node]:
        """The cuts that leave it nothing to train. A gather may be skipped on a single process."""
        if any(each.site is loss.site for each in loss.inputs):
            return []  # a field of a model's output
        if all(each.effect == "target" for each in loss.inputs):
            return []  # its prediction has been lost track of
        own = filter(self._is_own, graph.boundary(loss))
        cuts = [cut for cut in own if _may_learn(self.t, self.mark, graph.behind(cut))]
        if any(cut.cut and cut.cut.is_inference for cut in cuts) and self._is_unreduced(loss):
            return []  # it only scores each token, as a reference model does
        if not any(node.source for node in graph.attached(loss)):
            predicted = graph.predictions(loss)
            return sorted(cuts, key=lambda cut: cut not in predicted)
        gathers = [cut for cut in cuts if cut.cut and cut.cut.kind is CutKind.GATHER]
        return gathers if gathers and not _has_local_features(loss, gathers) else []

    def _is_unreduced(self, loss: Node) -> bool:
        is_asked_for = getattr(written.keyword(loss.site, "reduction"), "value", None) == "none"
        return is_asked_for and all(each.effect != "reduce" for each in graph.attached(*self.mark.outputs))

    # Its parts

    def idle_parts(self) -> Iterator[Blame]:
        """A part that its module means to train runs only with gradients off."""
        if not any(call.cut for call in self._calls):
            return
        for name, part in structure.children(self.module):
            calls = [call for call in self._calls if call.source and part in self.t.above(call.source)]
            first = next((call for call in calls if call.cut and self._is_own(call)), None)
            if not (first and first.cut and first.cut.kind is CutKind.NO_GRAD):
                continue
            setting = self._thaw(part, first)
            call = next((each for each in calls if self._is_swept_along(part, each)), None)
            if not (setting or call) or self._may_train(name, part):
                continue
            if setting:
                choice = setting.site, "whether it trains is chosen here"
                yield _blame("thawed", first, choice, what=f"`{name}`")
            elif call:
                way = part.site, "it starts from random weights"
                yield _blame("starved", call, way, what=f"`{name}`")

    @cached_property
    def _calls(self) -> list[Node]:
        return [each.node for each in self.t.history.between(Called, self.mark.began, self.mark.time)]

    def _may_train(self, name: str, part: Obj) -> bool:
        """Whether it is given data with gradients on, here or in a method that has not run."""
        t = self.t
        calls = [each.node for each in t.near(Called, part) if each.node.source]
        if any(not c.cut and c.inputs and c.source and part in t.above(c.source) for c in calls):
            return True
        methods = [
            each for each in structure.methods(self.module) if each.name not in ("__init__", "forward")
        ]
        ways = [name, *(each.name for each in methods if each in t.history.visits and name in each.words)]
        return any(_may_call(each, way) for each in methods if each not in t.history.visits for way in ways)

    def _thaw(self, part: Obj, call: Node) -> Trainable | None:
        """What lets it train: it is unfrozen, or is frozen only under an option."""
        t = self.t
        inside = set(structure.below(part))
        settings = [mark for mark, target in t.history.targets(Trainable) if target in inside]
        copies, of_the_whole = t.near(Copied, part), t.on(Trainable, self.module)
        if copies or of_the_whole or not settings:
            return None
        last, made = settings[-1], part.owners[self.module]
        if last.by is not By.USER or not call.source or t.freeze(call.source, call):
            return None
        if last.value is not False:
            return last if last.whole and last in t.on(Trainable, call.source) else None
        if any(each.evaluates and each.path <= made.path for each in t.on(Mode, part)):
            return None  # it is meant to stay as it is, with the option or without
        if any(each.time < last.time for each in t.on(Constructed, self.module) if each.time > made.time):
            return None  # a later freeze is for another end, such as a distributed run
        option = last.path - made.path - call.path
        is_flag = len(option) == 1 and all(isinstance(claim, Obj) for claim, _ in option)
        filled = [*t.near(Loaded, part), *t.near(Exposed, part), *t.near(Written, part)]
        is_about_weights = any(option <= each.path for each in filled)
        is_only = all(each.site is last.site and each.path == last.path for each in settings)
        return last if last.whole and is_flag and is_only and not is_about_weights else None

    def _is_swept_along(self, part: Obj, call: Node) -> bool:
        """Whether a new layer on top of a pretrained model has gradients off, as is meant only for that."""
        t, layer = self.t, call.source
        if not (layer and call.cut and t.is_fresh(layer)) or part.cls or t.may_be_frozen(layer):
            return False
        feeders = [each for each in graph.behind(*call.inputs) if each.source]
        is_told_apart = any(each.source and t.freeze(each.source, each) for each in feeders)
        return (
            any(self._is_pretrained(each, part) for each in feeders)
            and (is_told_apart or any(not each.cut and must(self.mark, each) for each in self._calls))
            and not any(_may_fill(mark, target is self.module) for mark, target in self._exposures(layer))
            and not any(
                {"parameters", "data"} <= {*each.words} for each in structure.methods(self.module)
            )  # an average
            and not self._has_a_twin(part)
        )

    def _exposures(self, layer: Obj) -> Iterator[tuple[Exposed, Obj]]:
        holders = self.t.above(layer)
        return (pair for pair in self.t.history.targets(self.t.exposure) if pair[1] in holders)

    def _is_pretrained(self, call: Node, part: Obj) -> bool:
        source = call.source
        return (
            source is not None
            and part not in self.t.above(source)
            and (source.source is Source.LOADED or self.t.freeze(source, call) is not None)
        )

    def _has_a_twin(self, part: Obj) -> bool:
        """A target network is built just like the one that trains."""
        others = (each for _, each in structure.children(self.module) if each is not part)
        return any(twins.spelling_of(each) == twins.spelling_of(part) for each in others)


def _may_fill(mark: Exposed, is_of_the_whole: bool) -> bool:
    """Whether code out of sight may load or freeze a layer. A library's base class only initializes."""
    if isinstance(mark, HandedOver):
        return bool(mark.may_do & (Does.WEIGHTS | Does.FREEZE))
    return not is_of_the_whole


def _may_call(method: tree.FunctionDef, name: str) -> bool:
    """Whether it calls the attribute, or hands its object to code that could."""
    own = [each.name for each in method.parameters[:1]]
    for call in tree.calls(method.body):
        is_builtin = isinstance(call.function, tree.Name) and hasattr(builtins, call.function.id)
        gets_it = any(isinstance(each, tree.Name) and each.id in own for each in call.positional)
        if call.method == name or (gets_it and not is_builtin):
            return True
    return False


def _entry(cut: Node) -> Node:
    """The first operation behind it in the same `no_grad` block, which all losses made of it share."""
    return min((node for node in graph.behind(cut) if node.cut == cut.cut), key=lambda node: node.time)


def _is_a_detour(cut: Node, live: list[Node]) -> bool:
    """Whether a prediction goes through a model with gradients off, or through a gather.

    It is one if a layer has made it, or if another loss function judges it.
    """
    assert cut.cut
    same = [node for node in graph.behind(cut) if node.cut == cut.cut]
    is_through_a_model = cut.cut.kind is CutKind.NO_GRAD and any(node.source for node in same)
    judged = {each.source for loss in live if loss.effect == "loss" for each in loss.inputs} - {None}
    entering = graph.attached(*(each for node in same for each in node.inputs))
    return (is_through_a_model or cut.cut.kind is CutKind.GATHER) and any(
        node.effect == "layer" or (node.effect == "given" and node.source in judged) for node in entering
    )


def _has_local_features(loss: Node, gathers: list[Node]) -> bool:
    """Whether more is attached in a run that gathers than targets and factors, such as a temperature."""

    def is_gathered(node: Node) -> bool:
        return not set(gathers).isdisjoint(graph.boundary(node))

    products = (node for node in graph.attached(loss) if node.effect == "compute" and len(node.inputs) > 1)
    compares_copies = any(all(map(is_gathered, node.inputs)) for node in products)
    reached = {loss: False}  # and whether each is used inside a branch that gathers
    pending = [loss]
    for node in pending:
        is_inside = reached[node] if node.effect == "join" else any(must(each, node) for each in gathers)
        inputs = [each for each in node.inputs if each.effect != "target"]
        if (node.effect == "scale" and compares_copies) or (node.effect == "join" and not is_inside):
            inputs = list(filter(is_gathered, inputs)) or inputs
        new = [each for each in inputs if not each.cut and each not in reached]
        reached |= dict.fromkeys(new, is_inside)
        pending += new
    return any(node.source for node in reached)
