"""Setting `requires_grad`, and what follows from a freeze."""

from __future__ import annotations

from difflib import get_close_matches

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.marks import By, Exposed, Mode, Trainable
from gradlint.analysis.domain.values import Cond, Const, Obj, Param, Value
from gradlint.analysis.python.machine import Machine
from gradlint.syntax import tree


def is_evaluating(m: Machine, module: Obj) -> bool:
    """Whether a frozen module is surely in evaluation mode. Any other may be switched back out of sight."""
    holders = structure.above(module)
    if not any(mark.value is False and mark.whole for each in holders for mark in m.marks(each, Trainable)):
        return False
    changes = [
        mark
        for each in structure.below(holders[-1])
        for kind in (Mode, Exposed)
        for mark in m.marks(each, kind)
    ]
    last = max(changes, key=lambda mark: mark.time, default=None)
    is_own = any(last in m.marks(each, Mode) for each in holders)
    return isinstance(last, Mode) and last.evaluates and is_own and last.path <= m.path


def selection(m: Machine, parameter: Param) -> paths.Path:
    """The tests that a parameter has passed since its loop began."""
    passed = parameter.passed | (m.path - parameter.birth if not parameter.name else m.path)
    return frozenset(
        (claim, truth) for claim, truth in passed if not (truth and isinstance(claim, paths.Both))
    )


def set_trainable(m: Machine, target: Obj | Param, wanted: Value, site: tree.Node, by: By = By.USER) -> None:
    value = bool(wanted.value) if isinstance(wanted, Const) else None
    module, whole, path = target, True, m.path
    named: tuple[str, ...] = ()
    if isinstance(target, Param):
        module, whole = target.owner, target.owner.type == structure.PARAMETER
        if not target.name:
            tests = [claim for claim, _ in selection(m, target) if not isinstance(claim, paths.Guard)]
            whole, path = not (tests or target.picked), target.birth & m.path
            passed = (claim for claim, truth in selection(m, target) if truth)
            named = tuple(claim.word for claim in passed if isinstance(claim, paths.Contains))
            if isinstance(wanted, Cond):  # as in `p.requires_grad = "lora" in name`
                value, whole = False, False
                m.record(Trainable(site, path, None, whole), module)
    assert isinstance(module, Obj)
    m.mark(module, Trainable(site, path, value, whole, by, named=named))


def is_meant_to_freeze(attribute: str) -> bool:
    """Whether setting it to False looks like a freeze."""
    return attribute == "trainable" or bool(get_close_matches(attribute, ["requires_grad"], 1, 0.8))
