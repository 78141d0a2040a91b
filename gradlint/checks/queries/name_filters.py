"""Tests of names that pick other parameters than they were meant to."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import names, paths, structure
from gradlint.analysis.domain.marks import Filtered, Optimizes, Trainable
from gradlint.analysis.domain.names import Entry, Match, Roster, Selection
from gradlint.analysis.domain.values import Obj, Param, Source
from gradlint.checks.faults import SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries import holdings, spelling
from gradlint.checks.queries.training import Training
from gradlint.core.events import Certainty, Site

SETS = "`requires_grad` is set here"

# Freezing


def futile(t: Training) -> Iterator[Fault]:
    for marks in _loops(t):
        matches = list(dict.fromkeys(match for mark in marks for match in mark.selection.matches))
        idle = next((mark for mark in marks if mark.selection.is_empty), None)
        first, certainty = marks[0], _certainty([mark.selection for mark in marks])
        if slip := next((each for each in matches if each.how == "always"), None):
            yield fault("always", slip.site, SOMETIMES, (first.site, SETS), name=slip.text)
        elif idle and all(each.is_empty for each in matches) and not _is_a_switch(marks):
            freezes = _whole_freezes(t, idle.selection.roster.module) if idle.value else []
            way = (idle.site, SETS), *((each.site, "all of it is frozen here") for each in freezes[-1:])
            yield fault("unmatched", matches[0].site, certainty, *way, why=spelling.explain(matches[0]))
        elif slip := next((each for each in matches if _is_misspelt(each, matches)), None):
            yield fault("partly", slip.site, certainty, (first.site, SETS), why=spelling.explain(slip))
        elif slip := _undoes_a_freeze(t, marks):
            yield fault("everything", slip.site, certainty, (first.site, SETS), how=slip.how, name=slip.text)


def _loops(t: Training) -> list[list[Filtered]]:
    """The statements of one loop are judged together, and for all the models that they are run on."""
    by_roster: dict[Roster, list[Filtered]] = {}
    for mark in t.history.every(Filtered):
        by_roster.setdefault(mark.selection.roster, []).append(mark)
    unknown = {each.site for each in t.history.every(Trainable) if not each.selection}
    loops: dict[frozenset[Site], list[Filtered]] = {}
    for marks in by_roster.values():
        if unknown.isdisjoint(sites := frozenset(each.site for each in marks)):
            loops.setdefault(sites, []).extend(marks)
    return list(loops.values())


def _is_a_switch(marks: list[Filtered]) -> bool:
    """A helper that turns whole models on and off may have an exception that only other models need."""
    settings = {(each.site, each.value) for each in marks if each.selection.is_all}
    return any((site, False) in settings for site, value in settings if value)


def _certainty(selections: list[Selection]) -> Certainty:
    return UNSETTLED if any(each.is_default for each in selections) else SOMETIMES


def _is_misspelt(match: Match, matches: list[Match]) -> bool:
    """A list in the code may name the parts of several models, or spell one part in several ways."""
    if not all(each.is_empty for each in matches if each.text == match.text) or match.how == "matches":
        return False
    if not (near := spelling.meant_by(match)):
        # One of the project's models may have the part under other settings.
        return match.is_chosen and match.members.roster.module.source is Source.LOADED
    return not any(
        spelling.nearness(each.text, near[0]) >= spelling.NEAR and each.passing for each in matches
    )


def _whole_freezes(t: Training, model: Obj) -> list[Trainable]:
    return [each for each in t.on(Trainable, model) if each.value is False and each.whole]


def _undoes_a_freeze(t: Training, marks: list[Filtered]) -> Match | None:
    thaw = next((each for each in marks if each.value and each.selection.is_all), None)
    if not thaw or not all(each.selection.is_all for each in marks if each.site is thaw.site and each.value):
        return None
    roster = thaw.selection.roster
    freezes = _whole_freezes(t, roster.module)
    if any(each.time < thaw.time for each in freezes) or any(each.value is False for each in marks):
        return next((each for each in thaw.selection.matches if each.passing == roster.everything), None)
    return None


def nothing_left(t: Training, found: Fault) -> Fault:
    """Where a test of names is why all of a model is frozen, it is the cause."""
    for mark, model in t.history.targets(Filtered):
        if not any(each.site is found.site for each in t.on(Trainable, model)):
            continue
        picked, way = mark.selection, [(found.site, "frozen here"), *((s.site, s.message) for s in found.way)]
        certainty = SOMETIMES if picked.is_default else found.certainty
        is_freeze = mark.site is found.site and mark.value is False
        for match in picked.matches if is_freeze or (mark.value and picked.is_empty) else ():
            if match.is_empty:
                return fault("unmatched", match.site, certainty, *way, why=spelling.explain(match))
            if is_freeze and match.passing == picked.roster.everything and match.how != "always":
                return fault("everything", match.site, certainty, *way, how=match.how, name=match.text)
    return found


# An optimizer's groups


def left_out(t: Training) -> Iterator[Fault]:
    settings = t.history.every(Optimizes)
    picks = [(each, names.selection(each.passed)) for setting in settings for each in setting.parameters]
    if not any(picked for _, picked in picks) or not t.is_whole_program:
        return
    for setting in settings:
        own = [(each, picked) for each, picked in picks if picked and each in setting.parameters]
        if not own or any(each.is_open for each in settings) or not t.steps(setting.optimizer):
            continue
        first = own[0][1]
        model, certainty = first.roster.module, _certainty([picked for _, picked in own])
        if len(own) == len(setting.parameters) and all(picked.is_empty for _, picked in own):
            if match := next((each for each in first.matches if each.is_empty), None):
                way = setting.site, holdings.MADE
                yield fault("unmatched", match.site, certainty, way, why=spelling.explain(match))
            continue
        rivals = [(each, picked) for each, picked in picks if t.overlap(each.owner, model)]
        selections = [picked for _, picked in rivals if picked and picked.roster.module is model]
        if len(selections) == len(rivals) and t.is_in_sight(model):
            lost = [each for each in _in_none(selections) if _is_meant_to_train(t, each, model, own)]
            if lost:
                yield fault("ungrouped", setting.site, certainty, what=_described(lost))


def _in_none(selections: list[Selection]) -> list[Entry]:
    first, *others = (dict.fromkeys(each.roster.at(each.failing)) for each in selections)
    return [
        entry for entry in first if entry.is_sure and entry.rest is None and all(entry in o for o in others)
    ]


def _is_meant_to_train(t: Training, entry: Entry, model: Obj, groups: list[tuple[Param, Selection]]) -> bool:
    """It has been unfrozen by name, or is a new head, or the groups are meant to take in everything."""
    marks = sorted(t.near(Trainable, model), key=lambda each: each.time)
    roster = groups[0][1].roster
    for mark in reversed(marks):
        if not (picked := mark.selection):
            if _is_beside(t, mark, entry, roster):
                continue
            return False
        if entry in picked.roster.at(picked.passing):
            return bool(mark.value) and not picked.is_all and _was_frozen(marks)
        if entry not in picked.roster.at(picked.failing):
            return False
    if any(entry in roster.at(roster.mask_of(head)) for head in roster.new_heads):
        return True
    if model.source is Source.LOADED and t.is_fresh(entry.owner):
        return True
    if len(groups) < 2 or structure.lineage(entry.owner)[0].source is not model.source:
        return False
    # A word that keeps it out of every group is there to do so.
    barred = [{each.text for each in _barring(parameter, entry)} for parameter, _ in groups]
    return any(barred) and not set.intersection(*barred)


def _is_beside(t: Training, mark: Trainable, entry: Entry, roster: Roster) -> bool:
    """Whether it is set on another part of the model."""
    masks = [roster.mask_of(part) for each, part in t.history.targets(Trainable) if each is mark]
    return all(mask and entry not in roster.at(mask) for mask in masks)


def _was_frozen(marks: list[Trainable]) -> bool:
    return any(each.value is False for each in marks)


def _barring(parameter: Param, entry: Entry) -> Iterator[Match]:
    """The tests that a group's members must fail, and that the entry passes."""
    for claim, truth in parameter.passed:
        match = claim.match if isinstance(claim, paths.Contains) and not truth else None
        if isinstance(match, Match) and entry in match.members.roster.at(match.passing):
            yield match


def _described(entries: list[Entry]) -> str:
    more = "" if len(entries) == 1 else " (and others)"
    return f"`{entries[0].name}`{more}"
