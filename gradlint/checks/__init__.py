"""What a unit did -> faults. Each file that is named after a rule registers that rule's check."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from gradlint.analysis.domain.code import Code
from gradlint.analysis.domain.history import History
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import RanEarly
from gradlint.analysis.driver.index import Unit
from gradlint.checks.faults import UNSETTLED, Fault
from gradlint.checks.queries import arms, benchmarks
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import CHECKS

for module in iter_modules(__path__):
    if module.name.startswith("gl"):
        import_module(f"{__name__}.{module.name}")

# The codes that a history cannot settle when it is out of order.
IN_DOUBT = {RanEarly.NOTHING: (), RanEarly.ACTIONS: ("GL3", "GL4", "GL5", "GL6"), RanEarly.ANYTHING: ("GL",)}
ABOUT_A_FORMULA = ("GL904", "GL905", "GL906", "GL910")  # these hold whoever the caller is
NEEDS = {need for check in CHECKS.values() for need in check.needs}
NAMED = {need.only_in for need in NEEDS}


def concerns(unit: Unit) -> Does:
    """What the rules that could find something in the unit look for. Nothing, if it need not run."""
    name = unit.name.rpartition(".")[2]
    return _concerns(unit.own, unit.does, name if name in NAMED else None)


@cache
def _concerns(own: Does, does: Does, name: str | None) -> Does:
    if Does.BACKWARD in does:
        return ANYTHING
    concerns = Does.NOTHING
    for need in NEEDS:
        # A top level is the last caller, so what it calls counts as its own.
        itself = does if name == "" and need.only_in is None else own
        if need.only_in in (None, name) and need.itself in itself and need.anywhere in does:
            concerns |= need.itself | need.anywhere
    return ANYTHING if Does.FRAMEWORK in concerns else concerns


def review(history: History, code: Code, file: Path, script: Path) -> list[Fault]:
    """Unknown code is first taken to be harmless. A fault that it could undo is then only `possible`.

    So is one that a test or a benchmark brings about, which often does on purpose what training must
    not. One that was no more than `possible` anyway rests on two guesses, and is dropped.
    """
    return [
        each
        for part in history.in_parts()
        if part.is_eventful()
        for each in _review_with_arms(part, code, file, script)
        if not code.is_for_another_framework(Path(each.site.span().filename))
    ]


def _review_with_arms(history: History, code: Code, file: Path, script: Path) -> list[Fault]:
    """A rule that has spoken of the whole step need not speak of its arms."""
    faults = _review(history, code, file, script, CHECKS)
    left = [name for name in arms.JUDGED if all(each.code != name for each in faults)]
    for site, arm in arms.of(history):
        faults += [replace(each, arm=site) for each in _review(arm, code, file, script, left)]
    return faults


def _review(history: History, code: Code, file: Path, script: Path, names: Iterable[str]) -> list[Fault]:
    trusting, doubting = Training(history, code, file, script, has_doubts=False), None
    faults = []
    for name in names:
        check = CHECKS[name]
        if found := list(check.find(trusting)):
            doubting = doubting or Training(history, code, file, script, has_doubts=True)
            sure = {each.site for each in check.find(doubting) if not _is_in_a_test(each, code)}
            is_a_benchmark = name in benchmarks.SPARED and benchmarks.is_one(trusting)
            if is_a_benchmark or (code.has_tests(file) and name not in ABOUT_A_FORMULA):
                sure = set()
            if name.startswith(IN_DOUBT[history.ran_early]):
                found = [each if each.mark else replace(each, certainty=UNSETTLED) for each in found]
            found = [each for each in found if each.site in sure or each.certainty is not UNSETTLED]
            faults += [
                replace(
                    each,
                    code=name,
                    unless=each.unless | check.unless,
                    certainty=each.certainty if each.site in sure else UNSETTLED,
                )
                for each in found
            ]
    return faults


def _is_in_a_test(fault: Fault, code: Code) -> bool:
    return code.has_tests(Path(fault.site.span().filename))
