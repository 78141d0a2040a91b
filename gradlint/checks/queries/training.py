"""What every check is given: a run and its optimizers, and which modules are new, frozen or in sight."""

from __future__ import annotations

from functools import cached_property

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import (
    Adopted,
    Called,
    Copied,
    Loaded,
    Stored,
    Trainable,
    Written,
)
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import NONE, Mark, Node, Obj, Source
from gradlint.analysis.libraries import building, tensors
from gradlint.checks.queries.moments import Moment, may, must
from gradlint.checks.queries.optimizers import Holds, Optimizers
from gradlint.checks.queries.run import is_lost
from gradlint.core import facts


class Training(Optimizers):
    def wraps(self, unknown: Obj, part: Obj) -> bool:
        """Whether unknown code made it of a model that has this part, and whose `forward` is in sight."""
        given = structure.lineage(unknown)[0].attrs.get(structure.HOLDS)
        return any(each.cls and each in self.above(part)[1:] for each in structure.modules_in(given or NONE))

    def is_in_sight(self, module: Obj, *moments: Moment, fears: Does = ANYTHING) -> bool:
        """Whether the unit made the module and, on the way to the moments, showed it to no unknown code.

        Code with a summary counts only if it may do what the caller `fears`.
        """
        is_made = all(not is_lost(each) for each in self.above(module) if not each.parent)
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

    def trainable_settings(self, module: Obj) -> list[Trainable]:
        """Those of it and of its holders that may bear on it, the oldest first."""
        marks = (each for each in self.on(Trainable, module) if _sets(each, module) is not False)
        return sorted(marks, key=lambda each: each.time)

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
