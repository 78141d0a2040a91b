"""Setting `requires_grad`, and what follows from a freeze."""

from __future__ import annotations

from collections.abc import Hashable
from difflib import get_close_matches

from gradlint.analysis.domain import configured, names, paths, structure
from gradlint.analysis.domain.marks import By, Exposed, Filtered, Mode, Trainable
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
    if isinstance(target, Param) and target.name:
        m.mark(target.owner, Trainable(site, m.path, value, target.owner.type == structure.PARAMETER, by))
        return
    module = target.owner if isinstance(target, Param) else target
    path = target.birth & m.path if isinstance(target, Param) else m.path
    tests = selection(m, target) if isinstance(target, Param) else paths.ANYWHERE
    is_picked = isinstance(target, Param) and target.picked
    if not is_picked and _set_by_name(m, module, tests, path, wanted, site):
        return
    whole = not is_picked and all(isinstance(claim, paths.Guard) for claim, _ in tests)
    when = _switch(wanted) if whole else paths.ANYWHERE
    if isinstance(wanted, Cond) and isinstance(target, Param):  # as in `p.requires_grad = "lora" in name`
        value, whole = False, False
        m.record(Trainable(site, path, None, whole), module)
    m.mark(module, Trainable(site, path, value, whole, by, named=_words(tests), when=when))


def _switch(wanted: Value) -> paths.Path:
    """What makes it true, if it is one of the program's settings or the opposite."""
    when = wanted.if_true if isinstance(wanted, Cond) else frozenset({(wanted, True)})
    settings = (isinstance(each, Obj) and (each.parent or configured.is_setting(each)) for each, _ in when)
    return when if all(settings) else paths.ANYWHERE


def _set_by_name(
    m: Machine, module: Obj, tests: paths.Path, path: paths.Path, wanted: Value, site: tree.Node
) -> bool:
    """False unless the tests are of names, and the model's are known."""
    if own := {claim for claim in path if _is_about(claim, module)}:  # a submodule that is picked by its name
        tests, path = tests | own, path - own
    ways: list[tuple[bool | None, paths.Path]] = [
        (bool(wanted.value) if isinstance(wanted, Const) else None, tests)
    ]
    if isinstance(wanted, Cond):
        ways = [(False, tests | wanted.if_false), (True, tests | wanted.if_true)]
    chosen = [(value, names.selection(passed), passed) for value, passed in ways]
    for value, picked, passed in chosen:
        if not picked:
            return False
        model = picked.roster.module
        m.record(Filtered(site, path, picked, value), model)
        if not picked.is_empty:
            cause = picked.matches[0].site if picked.is_default else None
            whole = picked.is_all and picked.roster.has_all_weights
            mark = Trainable(site, path, value, whole, cause=cause, named=_words(passed), selection=picked)
            m.mark(model, mark)
    return True


def _is_about(test: tuple[Hashable, bool], module: Obj) -> bool:
    return any(each.members.member is module for each in names.matches_in([test]))


def _words(tests: paths.Path) -> tuple[str, ...]:
    return tuple(claim.word for claim, truth in tests if truth and isinstance(claim, paths.Contains))


def is_meant_to_freeze(attribute: str) -> bool:
    """Whether setting it to False looks like a freeze."""
    return attribute == "trainable" or bool(get_close_matches(attribute, ["requires_grad"], 1, 0.8))
