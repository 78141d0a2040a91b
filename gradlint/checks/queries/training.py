"""What a history says about training: which modules are frozen, and which optimizers hold and step them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import cache, cached_property
from pathlib import Path as File
from typing import Any, TypeVar, cast

from gradlint.analysis.domain import names, paths, structure
from gradlint.analysis.domain.code import Code
from gradlint.analysis.domain.history import History
from gradlint.analysis.domain.marks import (
    Adopted,
    BackwardPass,
    Called,
    Copied,
    Differentiation,
    Exposed,
    GradRead,
    HandedOver,
    Loaded,
    Optimizes,
    Skipped,
    Stepped,
    Stored,
    Trainable,
    Written,
    Zeroed,
)
from gradlint.analysis.domain.summary import ANYTHING, TRAINS, Does
from gradlint.analysis.domain.values import NONE, Mark, Node, Obj, Param, Source
from gradlint.analysis.libraries import building, kinds, tensors
from gradlint.checks.queries import adversaries, graph
from gradlint.checks.queries.moments import Moment, may, must
from gradlint.core import facts

M = TypeVar("M", bound=Mark)
T = TypeVar("T")
U = TypeVar("U", Optimizes, Stepped)


class Holds(IntEnum):
    NO = 0
    MAYBE = 1
    SOME = 2
    ALL = 3


class Training:
    def __init__(self, history: History, code: Code, file: File, script: File, has_doubts: bool) -> None:
        self.history, self.code, self.file, self.script = history, code, file, script
        self.has_doubts = has_doubts
        self.exposure = Exposed if has_doubts else HandedOver  # the marks that may have changed an object
        self._answers: dict[object, Any] = {}
        self.certain = graph.Certain()
        self.above: Callable[[Obj], list[Obj]] = cache(structure.above)
        self.holds: Callable[[Obj, Obj], Holds] = cache(self._holds)
        self.attached: Callable[[Node | None], list[Node]] = cache(graph.attached)
        self.sources: Callable[[Node | None], list[Obj]] = cache(self._sources)
        self.consumers: Callable[[Differentiation], list[Obj]] = cache(self._consumers)
        self._indexes: dict[type, tuple[dict[Obj, list[Mark]], dict[Obj, list[Mark]]]] = {}

    def once(self, query: Callable[[Training], Iterable[T]]) -> list[T]:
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

    def files(self) -> list[File]:
        """The unit's own, and those that it imports."""
        return self.code.all_imports(self.file, self.script)

    def uses(self, trait: str) -> bool:
        """Whether the unit makes a library call that has this trait."""
        return trait in self.history.traits

    def last_backward(self, now: Moment) -> BackwardPass | None:
        return next((each for each in self.history.before(BackwardPass, now.time) if may(each, now)), None)

    def next_backward(self, now: Moment) -> BackwardPass | None:
        return next((each for each in self.history.after(BackwardPass, now.time) if may(each, now)), None)

    # Modules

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
            rival = structure.lineage(theirs)[0]
            if _is_known_only_by_class(root) and rival is not root and rival.cls is root.cls:
                return True
            if _is_lost(root) and not (is_older and theirs.source is Source.BUILT and not theirs.parent):
                return True
            # An attribute that the source does not set, or an unknown index, may lead to any other part.
            is_vague = any(each.label[:2] in ("()", "[?") for each in inner) or not theirs.parent
            if inner and is_vague and root in self.above(theirs):
                return True
        return one.parent is not None and kinds.may_be_same(one, other) and other.parent is not None

    def overlap(self, one: Obj, other: Obj) -> bool:
        return one in self.above(other) or other in self.above(one) or self._may_be_alias(one, other)

    def wraps(self, unknown: Obj, part: Obj) -> bool:
        """Whether unknown code made it of a model that has this part, and whose `forward` is in sight."""
        given = structure.lineage(unknown)[0].attrs.get(structure.HOLDS)
        return any(each.cls and each in self.above(part)[1:] for each in structure.modules_in(given or NONE))

    def is_in_sight(self, module: Obj, *moments: Moment, fears: Does = ANYTHING) -> bool:
        """Whether the unit made the module and, on the way to the moments, showed it to no unknown code.

        Code with a summary counts only if it may do what the caller `fears`.
        """
        is_made = all(not _is_lost(each) for each in self.above(module) if not each.parent)
        shown = (
            each for each in self.near(self.exposure, module) if getattr(each, "may_do", ANYTHING) & fears
        )
        is_shown = any(may(each, *moments) for each in shown)
        return is_made and module.born > self.history.start and not is_shown

    def is_made_for(self, call: Called, layer: Obj) -> bool:
        """Whether the `forward` that calls the layer has built it, and no older module keeps it."""
        began = call.forward_began
        return began is not None and all(each.born > began for each in self.above(layer))

    def is_fresh(self, module: Obj) -> bool:
        """Whether it has weights, which keep their random values unless they are trained."""
        has_weights = module.type == structure.PARAMETER or facts.has_trait(module.type, "has-weights")
        return (
            has_weights
            and module.source is Source.BUILT
            and not (module.parent or self.on(Copied, module))
            and all(load.time < module.born or load in self._resumes for load in self.near(Loaded, module))
            and all(mark.is_random for mark in self.near(Written, module))
        )

    @cached_property
    def _resumes(self) -> set[Loaded]:
        """The loads of a whole model that a first run goes without, and the other loads beside them."""
        optional = [
            (load, module)
            for load, module in self.history.targets(Loaded)
            if load.is_exact and (load.may_fail or not any(must(load, each) for each in self.passes))
        ]
        ways = {
            (load.path, load.may_fail)
            for load, module in optional
            if self.held(module, self.optimizers) is Holds.ALL
        }
        return {load for load, _ in optional if (load.path, load.may_fail) in ways}

    def may_be_frozen(self, module: Obj) -> bool:
        return any(
            not mark.value and _sets(mark, module) is not False for mark in self.near(Trainable, module)
        )

    def freeze(self, module: Obj, now: Moment) -> Trainable | None:
        """What has surely frozen all of the module by now."""
        settings = self.on(Trainable, module)
        freezes = [m for m in settings if m.value is False and _sets(m, module) and must(m, now)]
        last = max((mark for mark in freezes if mark.time < now.time), key=lambda m: m.time, default=None)
        if last is None:
            return None
        holders = self.above(next(target for mark, target in self.history.targets(Trainable) if mark is last))
        changes: list[Mark] = [
            *(
                mark
                for mark in self.near(Trainable, module)
                if (mark.value is not False or not (mark.whole or mark.selection))
                and _sets(mark, module) is not False
            ),
            *self.near(self.exposure, module),
            *(
                m
                for m in self.near(Adopted, module)
                if self.overlap(m.child, module) and m.child not in holders
            ),
        ]
        # In a loop, a later change comes before the next round.
        end = loop.end if (loop := self.history.loop_of(now.time)) else now.time
        return None if any(last.time < each.time < end and may(each, last) for each in changes) else last

    def name(self, module: Obj) -> str:
        """As the user would: by its attribute or its variable, and only failing those by its class."""
        if own := _own_name(module):
            return f"`{own}`"
        holders = self.above(module)
        kept = (
            mark.name for mark in self.history.every(Stored) if module in structure.modules_in(mark.value)
        )
        if holder := next(filter(None, map(_own_name, holders)), None) or next(kept, None):
            return f"a layer of `{holder}`"
        kind = module.cls.node.name if module.cls else module.type.rpartition(".")[2]
        return f"`{kind}`" if kind.isidentifier() else "a module"

    def place(self, module: Obj) -> Mark | None:
        """Where it becomes another module's attribute."""
        return next(iter(module.owners.values()), None)

    # Optimizers

    def settings(self, optimizer: Obj) -> list[Optimizes]:
        return self._settings.get(optimizer, [])

    @cached_property
    def _settings(self) -> dict[Obj, list[Optimizes]]:
        return _by_optimizer(self.history.every(Optimizes))

    @cached_property
    def optimizers(self) -> list[Obj]:
        """Those that are made or stepped."""
        marks: list[Optimizes | Stepped] = [*self.history.every(Optimizes), *self.history.every(Stepped)]
        return [
            each for each in dict.fromkeys(mark.optimizer for mark in marks) if not self._is_a_schedule(each)
        ]

    @cached_property
    def stepping(self) -> list[Obj]:
        """The optimizers that step."""
        return [each for each in self.optimizers if self.steps(each)]

    def _is_a_schedule(self, stepped: Obj) -> bool:
        """It is of unknown make and is never cleared, beside a real optimizer that is cleared itself."""
        if self.settings(stepped) or stepped.is_module or kinds.is_optimizer(stepped):
            return False
        is_scaled = any(each.by_scaler for each in self.steps(stepped))
        zeroes = self.history.every(Zeroed)
        return bool(zeroes) and not is_scaled and all(each.subject in self._settings for each in zeroes)

    def steps(self, optimizer: Obj) -> list[Stepped]:
        return self._steps.get(optimizer, [])

    @cached_property
    def _steps(self) -> dict[Obj, list[Stepped]]:
        return _by_optimizer(self.history.every(Stepped))

    def _holds(self, optimizer: Obj, source: Obj) -> Holds:
        settings = self.settings(optimizer)
        if all(each.is_open for each in settings) and optimizer in self._held_by_use:
            owners = (each for each, held in self._held_by_use.items() if source in held)
            if owner := next(owners, None):
                return Holds.ALL if owner is optimizer else Holds.NO
        is_too_new = source.type == tensors.LEAF and not settings and source.born > _made_by(optimizer)
        is_open = not settings or any(each.is_open for each in settings)
        found = [Holds.MAYBE if is_open and not is_too_new else Holds.NO]
        for setting in settings:
            found += [self._covers(each, source) for each in setting.parameters]
            found += [Holds.ALL for node in setting.tensors if source in self.sources(node)]
        return max(found)

    @cached_property
    def _held_by_use(self) -> dict[Obj, set[Obj]]:
        cleared = {each.subject for each in self.history.every(Zeroed)}
        steps = (each for each in self.history.every(Stepped) if each.optimizer in cleared)
        turns = [
            (each.optimizer, last.loss) for each in steps if (last := self.last_backward(each)) and last.loss
        ]
        return adversaries.holdings(turns)

    def _covers(self, parameter: Param, module: Obj) -> Holds:
        if parameter.owner in self.above(module):
            left_out = (claim.modules for claim, _ in parameter.passed if isinstance(claim, paths.Within))
            if any(each in self.above(module) for modules in left_out for each in modules):
                return Holds.NO
            picked = names.selection(parameter.passed)
            if picked and not picked.is_default and picked.picks(module) is False:
                return Holds.NO
            is_all = not (parameter.name or parameter.picked or is_selected(parameter))
            return Holds.ALL if is_all or module.type == structure.PARAMETER else Holds.SOME
        if module in self.above(parameter.owner):
            return Holds.SOME
        holder = module.parent  # what is called on an unknown model may be a method, which uses any part
        may_be_a_method = (
            holder and not (holder.cls or module.is_module) and holder in self.above(parameter.owner)
        )
        return Holds.MAYBE if may_be_a_method or self._may_be_alias(parameter.owner, module) else Holds.NO

    def held(self, module: Obj, optimizers: Iterable[Obj]) -> Holds:
        return max((self.holds(each, module) for each in optimizers), default=Holds.NO)

    def is_cleared(self, stepped: Obj) -> bool:
        """By its own `zero_grad` or a wrapper's. That of a module which keeps it tells nothing about it."""
        subjects = (each.subject for each in self.on(Zeroed, stepped))
        return any(each is stepped or not (each and each.is_module) for each in subjects)

    def clears(self, zeroed: Zeroed, optimizer: Obj) -> bool:
        """Whether it surely clears all that the optimizer would apply."""
        owners = [each.owner for setting in self.settings(optimizer) for each in setting.parameters]
        return zeroed.subject is optimizer or (
            bool(owners) and all(zeroed.subject in self.above(owner) for owner in owners)
        )

    def may_clear(self, zeroed: Zeroed, optimizer: Obj) -> bool:
        subject = zeroed.subject
        if subject is None:
            return not zeroed.is_selective
        if subject is optimizer or not self.settings(optimizer):
            return True
        if not (settings := self.settings(subject)):
            return not subject.is_module or self.holds(optimizer, subject) > Holds.NO
        return any(self.holds(optimizer, p.owner) or s.is_open for s in settings for p in s.parameters)

    def _consumers(self, backward: Differentiation) -> list[Obj]:
        """The optimizers that may apply what this line computes."""
        same = [each for each in self.passes if each.site is backward.site]
        made = (each for each in self.optimizers if all(may(s, backward) for s in self.settings(each)[:1]))
        found = [each for each in made if same and self._may_step_unseen(each)]
        for step in self.history.every(Stepped):
            earlier = [each for each in same if each.time < step.time and may(each, step)]
            if earlier and step.optimizer not in found and step.optimizer in self.optimizers:
                zeroes = self.history.between(Zeroed, earlier[-1].time, step.time)
                if not any(self.clears(z, step.optimizer) and must(z, earlier[-1], step) for z in zeroes):
                    found.append(step.optimizer)
        return found

    # Tensors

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

    def may_require_grad(self, node: Node, now: Moment) -> bool:
        """Whether the node has a graph of its own, whatever its inputs are."""
        if node.source is None:
            return False
        if node.effect == "given" or (node.effect == "unknown" and not node.inputs):
            return not self._is_batch(node.source, now) and not self.freeze(node.source, node)
        return not self.freeze(node.source, node)

    def requires_grad(self, node: Node) -> bool:
        """Whether it surely has."""
        source = node.source
        if source is None or node.effect not in ("layer", "weight", "leaf") or self.may_be_frozen(source):
            return False
        if source.type == tensors.LEAF:
            return True
        if building.WEIGHTLESS in source.attrs:
            return False
        return self.held(source, self.optimizers) >= Holds.SOME or (
            self.is_fresh(source) and self.is_in_sight(source)
        )

    def _is_batch(self, value: Obj, now: Moment) -> bool:
        """An unknown item that the training loop goes over is data."""
        this = self.history.round_of(now.time)
        parts = structure.lineage(value)
        is_item = any(each.label.startswith("[?") and this and each.born < this.start for each in parts)
        return is_item and not any(each.is_module for each in parts)

    @cached_property
    def reads_tensor_gradients(self) -> bool:
        return any(mark.result for mark in self.history.every(GradRead))

    def _may_step_unseen(self, optimizer: Obj) -> bool:
        return any(
            isinstance(each, HandedOver) or not self.steps(optimizer) for each in self.on(Exposed, optimizer)
        )


def _own_name(module: Obj) -> str:
    labels = (
        label for owner in module.owners for label, child in structure.children(owner) if child is module
    )
    if label := next((each for each in (*labels, module.label) if each.isidentifier()), None):
        return label
    return module.variable[1] if module.variable else ""


def _sets(mark: Trainable, module: Obj) -> bool | None:
    """Whether it is for all of the module's parameters or for none. None if for some, or if unknown."""
    if mark.whole:
        return True
    return mark.selection.picks(module) if mark.selection and not mark.selection.is_default else None


def is_selected(parameter: Param) -> bool:
    """Whether it has passed a test, other than of `requires_grad`."""
    return any(not isinstance(claim, paths.Guard) for claim, _ in parameter.passed)


def is_filtered(parameter: Param) -> bool:
    return (paths.Guard(parameter.identity, "requires_grad"), True) in parameter.passed


def _is_lost(root: Obj) -> bool:
    """Whether an object could be any other: nothing says where it was made, or it was made of modules."""
    if root.source is Source.GIVEN:
        return not root.cls
    return root.source is Source.COMPUTED and (not root.type or structure.HOLDS in root.attrs)


def _is_known_only_by_class(root: Obj) -> bool:
    """As an annotated argument is."""
    return root.source is Source.COMPUTED and root.cls is not None


def _made_by(optimizer: Obj) -> float:
    """When it was there at the latest. An attribute of what is given is only named once it is read."""
    root = structure.lineage(optimizer)[0]
    return root.born if root.source is Source.GIVEN else float("inf")


def _by_optimizer(marks: list[U]) -> dict[Obj, list[U]]:
    found: dict[Obj, list[U]] = {}
    for mark in marks:
        found.setdefault(mark.optimizer, []).append(mark)
    return found
