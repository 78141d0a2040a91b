"""A history, indexed for the checks: its backward passes, and the marks on each object and its aliases."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, cached_property
from pathlib import Path as File
from typing import Any, TypeVar, cast

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.code import Code
from gradlint.analysis.domain.history import History
from gradlint.analysis.domain.marks import (
    BackwardPass,
    Differentiation,
    Exposed,
    GradRead,
    HandedOver,
    Loaded,
    Optimizes,
    Skipped,
    Stepped,
)
from gradlint.analysis.domain.summary import TRAINS, Does
from gradlint.analysis.domain.values import Mark, Node, Obj, Source
from gradlint.analysis.libraries import kinds
from gradlint.checks.queries import graph
from gradlint.checks.queries.moments import Moment, may
from gradlint.core import models

M = TypeVar("M", bound=Mark)
R = TypeVar("R", bound="Run")
T = TypeVar("T")
U = TypeVar("U", Optimizes, Stepped)


class Run:
    def __init__(self, history: History, code: Code, file: File, script: File, has_doubts: bool) -> None:
        self.history, self.code, self.file, self.script = history, code, file, script
        self.has_doubts = has_doubts
        self.exposure = Exposed if has_doubts else HandedOver  # the marks that may have changed an object
        self._answers: dict[object, Any] = {}
        self.certain = graph.Certain()
        self.above: Callable[[Obj], list[Obj]] = cache(structure.above)
        self.attached: Callable[[Node | None], list[Node]] = cache(graph.attached)
        self.sources: Callable[[Node | None], list[Obj]] = cache(self._sources)
        self._indexes: dict[type, tuple[dict[Obj, list[Mark]], dict[Obj, list[Mark]]]] = {}

    def once(self: R, query: Callable[[R], Iterable[T]]) -> list[T]:
        """The answer to a query that several checks share."""
        if query not in self._answers:
            self._answers[query] = list(query(self))
        return cast(list[T], self._answers[query])

    @cached_property
    def passes(self) -> list[BackwardPass]:
        return self.history.every(BackwardPass)

    @cached_property
    def is_whole_program(self) -> bool:
        """Whether what the history lacks did not happen."""
        history = self.history
        # Most code that mentions `requires_grad` and takes no weights works on plain tensors.
        hides_a_freeze = any(Does.FREEZE | Does.WEIGHTS in each.may_do for each in history.every(Skipped))
        return history.is_closed and not (hides_a_freeze or history.hides(TRAINS | Does.TRAINER))

    @cached_property
    def reads_tensor_gradients(self) -> bool:
        return any(mark.result for mark in self.history.every(GradRead))

    def files(self) -> list[File]:
        """The unit's own, and those that it imports."""
        return self.code.all_imports(self.file, self.script)

    def uses(self, trait: str) -> bool:
        """Whether the unit makes a library call that has this trait."""
        return trait in self.history.traits

    def end_of_turn(self, now: Moment) -> float:
        """When the next backward pass comes, if one does."""
        return following.time if (following := self.next_backward(now)) else float("inf")

    def last_backward(self, now: Moment) -> BackwardPass | None:
        return next((each for each in self.history.before(BackwardPass, now.time) if may(each, now)), None)

    def next_backward(self, now: Moment) -> BackwardPass | None:
        return next((each for each in self.history.after(BackwardPass, now.time) if may(each, now)), None)

    def _sources(self, root: Node | None) -> list[Obj]:
        return list(dict.fromkeys(node.source for node in self.attached(root) if node.source))

    def reaches(self, backward: Differentiation, module: Obj) -> bool:
        """Whether a part of the module, or a model that contains it, is attached to the loss."""
        return any(
            each in self.above(module) or module in self.above(each) for each in self.sources(backward.loss)
        )

    def trained_after(self, mark: Mark, module: Obj) -> BackwardPass | None:
        later = (each for each in self.history.after(BackwardPass, mark.time) if may(each, mark))
        reached = (each for each in later if not self.history.leaves_before(mark, each))
        return next((each for each in reached if self.reaches(each, module)), None)

    def settings(self, optimizer: Obj) -> list[Optimizes]:
        return self._settings.get(optimizer, [])

    @cached_property
    def _settings(self) -> dict[Obj, list[Optimizes]]:
        return _by_optimizer(self.history.every(Optimizes))

    def steps(self, optimizer: Obj) -> list[Stepped]:
        return self._steps.get(optimizer, [])

    @cached_property
    def _steps(self) -> dict[Obj, list[Stepped]]:
        return _by_optimizer(self.history.every(Stepped))

    def on(self, kind: type[M], module: Obj) -> list[M]:
        """The marks on a module, and on those that contain it."""
        return [mark for each in self.above(module) for mark in self._index(kind)[0].get(each, ())]  # type: ignore[misc]

    def near(self, kind: type[M], module: Obj) -> list[M]:
        """The same, and the marks on its parts and on what may be one of them."""
        return [*self.on(kind, module), *self._index(kind)[1].get(module, ()), *self._vague(kind, module)]  # type: ignore[list-item]

    def _index(self, kind: type[Mark]) -> tuple[dict[Obj, list[Mark]], dict[Obj, list[Mark]]]:
        if kind not in self._indexes:
            own, inside = self._indexes[kind] = {}, {}
            factories = {each.site for each in self.history.every(Optimizes) if self.steps(each.optimizer)}
            for mark, target in self.history.targets(kind):
                if type(mark) is Exposed and mark.site in factories:
                    continue  # it has only made an optimizer
                own.setdefault(target, []).append(mark)
                for holder in self.above(target)[1:]:
                    inside.setdefault(holder, []).append(mark)
        return self._indexes[kind]

    def _vague(self, kind: type[Mark], module: Obj) -> Iterable[Mark]:
        for target, marks in self._index(kind)[0].items():
            if kind is Loaded and self._keeps_no_weights(target):
                continue
            if (target.is_module or not issubclass(kind, Exposed)) and self._may_be_alias(target, module):
                yield from marks

    def _keeps_no_weights(self, loaded: Obj) -> bool:
        """An optimizer, a scheduler and a scaler have a `load_state_dict` too."""
        return not loaded.is_module and (
            loaded in self._settings or loaded in self._steps or kinds.is_scaler(loaded)
        )

    def _may_be_alias(self, one: Obj, other: Obj) -> bool:
        if one in self.above(other) or other in self.above(one):
            return False
        for mine, theirs in ((one, other), (other, one)):
            root, *inner = structure.lineage(mine)
            is_older = root.source is Source.COMPUTED and root.born < theirs.born
            if _may_be_its_holder(root, theirs):
                return True
            if is_lost(root) and not (is_older and theirs.source is Source.BUILT and not theirs.parent):
                return True
            # An attribute that the source does not set, or an unknown index, may lead to any other part.
            is_vague = any(each.label[:2] in ("()", "[?") for each in inner) or not (
                theirs.parent or _is_in_its_tree(root, inner)
            )
            if inner and is_vague and root in self.above(theirs):
                return True
        return one.parent is not None and kinds.may_be_same(one, other) and other.parent is not None

    def overlap(self, one: Obj, other: Obj) -> bool:
        return one in self.above(other) or other in self.above(one) or self._may_be_alias(one, other)


def _is_in_its_tree(root: Obj, inner: list[Obj]) -> bool:
    """Whether the way to a part begins with a child that the library's model is known to have."""
    known = models.architectures(root.type) if inner and root.source is Source.LOADED else ()
    return bool(known) and all(inner[0].label in each.root.children for each in known)


def is_lost(root: Obj) -> bool:
    """Whether an object could be any other: nothing says where it was made, or it was made of modules."""
    if root.source is Source.GIVEN:
        return not root.cls
    return root.source is Source.COMPUTED and (not root.type or structure.HOLDS in root.attrs)


def _may_be_its_holder(root: Obj, part: Obj) -> bool:
    """An object that is known only by its class, as an annotated argument is, may be any other of it."""
    if root.source is not Source.COMPUTED or root.cls is None:
        return False
    holder = structure.lineage(part)[0]
    return holder is not root and holder.cls is root.cls


def _by_optimizer(marks: list[U]) -> dict[Obj, list[U]]:
    found: dict[Obj, list[U]] = {}
    for mark in marks:
        found.setdefault(mark.optimizer, []).append(mark)
    return found
