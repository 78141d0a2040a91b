"""GL506: unscaling before a clip. A second `unscale_` before one step raises, so it must run at most once."""

from __future__ import annotations

import libcst as cst

from gradlint.checks.faults import Fault
from gradlint.fixes.code import Files, called, expect, is_dotted, require, walk
from gradlint.fixes.proposal import Proposal


def unscale(files: Files, fault: Fault) -> Proposal:
    require(fault.message == "scaled" and fault.is_clear_cut)
    clip, step = files.at(fault.site), files.at(fault.way[0].site)
    code, call = clip.code, expect(step.node, cst.Call)
    scaler, optimizer = expect(call.func, cst.Attribute).value, call.args[0].value
    require(len(call.args) == 1 and is_dotted(scaler) and is_dotted(optimizer))
    require(code.file.mentions(r"\.scale\("))

    line, step_line = clip.own_line(), step.own_line()
    block, beside = step_line.outer.node, line
    while beside.outer.node is not block:
        beside = beside.outer
        require(isinstance(beside.node, cst.If | cst.Else | cst.IndentedBlock))
    siblings = list(block.children)
    first, last = siblings.index(beside.node), siblings.index(step_line.node)
    require(first < last)

    calls = [node for each in siblings[:last] for node in walk(each) if called(node)]
    position = calls.index(clip.node)
    since = max((n for n, each in enumerate(calls[:position]) if called(each) == "backward"), default=0)
    require(not any(called(each).startswith("clip_grad") for each in calls[since:position]))
    require(not any(called(each) == "unscale_" for each in calls[since:]))
    assigned = (
        node.target for each in siblings[first:last] for node in walk(each) if hasattr(node, "target")
    )
    require(not any(each.deep_equals(scaler) or each.deep_equals(optimizer) for each in assigned))
    return Proposal(
        "unscale", [code.above(line.node, f"{code.text(scaler)}.unscale_({code.text(optimizer)})")]
    )
