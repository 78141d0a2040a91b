"""Fixes that set one keyword argument."""

from __future__ import annotations

import libcst as cst

from gradlint.checks.faults import Fault
from gradlint.core.finding import Edit
from gradlint.fixes.code import Files, NodeInTree, called, expect, require
from gradlint.fixes.proposal import Proposal


def create_graph(files: Files, fault: Fault) -> Proposal:
    place = files.at(fault.site)
    retains = _keyword(expect(place.node, cst.Call), "retain_graph")
    require(retains is None or place.code.text(retains.value) in ("True", "None"))
    return Proposal("create-graph", set_keyword(place, "create_graph", "True", most_positional=3))


def load_trainable(files: Files, fault: Fault) -> Proposal:
    place = files.at(fault.site)
    require(called(place.node) in ("from_pretrained", "load_adapter"))  # and not an injection
    return Proposal("trainable", set_keyword(place, "is_trainable", "True", most_positional=2))


def not_reentrant(files: Files, fault: Fault) -> Proposal:
    require(fault.message == "block" and fault.is_clear_cut)
    place = files.at(fault.site)
    most = 3 if called(place.node) == "checkpoint_sequential" else None  # its fourth is this very argument
    return Proposal("not-reentrant", set_keyword(place, "use_reentrant", "False", most))


def modifier_rank(files: Files, fault: Fault) -> Proposal:
    require(fault.message == "gather" and fault.is_clear_cut)
    return Proposal(
        "modifier", set_keyword(files.at(fault.way[0].site), "modifier_rank", "0", most_positional=1)
    )


def _keyword(call: cst.Call, name: str) -> cst.Arg | None:
    return next((each for each in call.args if each.keyword and each.keyword.value == name), None)


def set_keyword(place: NodeInTree, name: str, value: str, most_positional: int | None = None) -> list[Edit]:
    code, call = place.code, expect(place.node, cst.Call)
    require(call.args and not any(each.star for each in call.args))
    require(most_positional is None or sum(not each.keyword for each in call.args) <= most_positional)
    if given := _keyword(call, name):
        require(code.text(given.value) in {"True", "False", "None"} - {value})  # a variable is a choice
        return [code.replace(given.value, value)]
    last = call.args[-1]
    require(not isinstance(last.value, cst.GeneratorExp) or last.value.lpar)
    start, end = code.span(last), code.span(call)
    lead = start.line[: start.column - 1]
    if isinstance(last.comma, cst.Comma) and not lead.strip() and code.span(last.comma).row < end.end_row:
        return [code.insert(end.end_row, 1, f"{lead}{name}={value},\n")]  # one argument a row
    return [code.after(last.value, f", {name}={value}")]
