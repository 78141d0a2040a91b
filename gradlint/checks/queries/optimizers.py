"""Which optimizers a run has, what each holds and clears, and which apply a backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import cache, cached_property

from gradlint.analysis.domain import names, paths, structure
from gradlint.analysis.domain.marks import (
    Differentiation,
    Exposed,
    HandedOver,
    Optimizes,
    Stepped,
    Zeroed,
)
from gradlint.analysis.domain.values import Mark, Obj, Param, Source
from gradlint.analysis.libraries import kinds, tensors
from gradlint.checks.queries import adversaries
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.run import Run


class Holds(IntEnum):
    NO = 0
    MAYBE = 1
    SOME = 2
    ALL = 3


class Optimizers(Run):
    @cached_property
    def holds(self) -> Callable[[Obj, Obj], Holds]:
        return cache(self._holds)

    @cached_property
    def consumers(self) -> Callable[[Differentiation], list[Obj]]:
        return cache(self._consumers)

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
        may_be_it = self._may_be_alias(parameter.owner, module) and not self._is_apart(
            module, parameter.owner
        )
        return Holds.MAYBE if may_be_a_method or may_be_it else Holds.NO

    def _is_apart(self, module: Obj, optimized: Obj) -> bool:
        """Two unknown models are not the same if each has an optimizer of its own in one run."""
        roots = [structure.lineage(each)[0] for each in (module, optimized)]
        if roots[0] is roots[1] or any(structure.HOLDS in each.attrs for each in roots):
            return False
        mine, theirs = (self._made_of.get(each, []) for each in roots)
        return any(a.optimizer is not b.optimizer and must(a, b) and must(b, a) for a in mine for b in theirs)

    @cached_property
    def _made_of(self) -> dict[Obj, list[Optimizes]]:
        found: dict[Obj, list[Optimizes]] = {}
        for setting in self.history.every(Optimizes):
            for owner in {each.owner for each in setting.parameters}:
                found.setdefault(owner, []).append(setting)
        return found

    def held(self, module: Obj, optimizers: Iterable[Obj]) -> Holds:
        return max((self.holds(each, module) for each in optimizers), default=Holds.NO)

    def is_cleared(self, stepped: Obj) -> bool:
        """By its own `zero_grad` or a wrapper's. That of a module which keeps it tells nothing about it."""
        subjects = (each.subject for each in self.on(Zeroed, stepped))
        return any(each is stepped or not (each and each.is_module) for each in subjects)

    def is_made_or_cleared(self, stepped: Obj) -> bool:
        """Then it is an optimizer, and not whatever else has a `step`."""
        return bool(self.settings(stepped)) or self.is_cleared(stepped)

    def may_exist(self, optimizer: Obj, now: Mark) -> bool:
        """Not if it is made on another branch."""
        return all(may(each, now) for each in self.settings(optimizer)[:1])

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
        """The optimizers that may apply what this line computes. A helper's line may get several losses."""
        same = [each for each in self.passes if _places(each) == _places(backward)]
        made = (each for each in self.optimizers if self.may_exist(each, backward))
        found = [each for each in made if same and self._may_step_unseen(each)]
        for step in self.history.every(Stepped):
            earlier = [each for each in same if each.time < step.time and may(each, step)]
            if earlier and step.optimizer not in found and step.optimizer in self.optimizers:
                zeroes = self.history.between(Zeroed, earlier[-1].time, step.time)
                if not any(self.clears(z, step.optimizer) and must(z, earlier[-1], step) for z in zeroes):
                    found.append(step.optimizer)
        return found

    def _may_step_unseen(self, optimizer: Obj) -> bool:
        return any(
            isinstance(each, HandedOver) or not self.steps(optimizer) for each in self.on(Exposed, optimizer)
        )


def _places(backward: Differentiation) -> tuple[object, object]:
    return backward.site, backward.loss and backward.loss.site


def is_selected(parameter: Param) -> bool:
    """Whether it has passed a test, other than of `requires_grad`."""
    return any(not isinstance(claim, paths.Guard) for claim, _ in parameter.passed)


def is_filtered(parameter: Param) -> bool:
    return (paths.Guard(parameter.identity, "requires_grad"), True) in parameter.passed


def _made_by(optimizer: Obj) -> float:
    """When it was there at the latest. An attribute of what is given is only named once it is read."""
    root = structure.lineage(optimizer)[0]
    return root.born if root.source is Source.GIVEN else float("inf")
