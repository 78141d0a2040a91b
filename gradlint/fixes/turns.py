"""Fixes of what a step applies, and of when a scheduler steps."""

from __future__ import annotations

import libcst as cst

from gradlint.checks.faults import Fault
from gradlint.fixes import operands
from gradlint.fixes.code import Files, expect, is_dotted, require
from gradlint.fixes.proposal import Proposal


def stop_the_leak(files: Files, fault: Fault) -> Proposal:
    require(fault.is_clear_cut)
    if fault.message == "target":
        return Proposal("detach", operands.call_on_operand(files.at(fault.site), 1, "detach()"))
    backward, step = (files.at(each.site) for each in fault.way)
    call, line = expect(step.node, cst.Call), backward.own_line()
    optimizer = expect(call.func, cst.Attribute).value
    require(not call.args and is_dotted(optimizer) and line.outer.node is step.own_line().outer.node)
    return Proposal("clear", [step.code.above(line.node, f"{step.code.text(optimizer)}.zero_grad()")])


def step_by_epoch(files: Files, fault: Fault) -> Proposal:
    """The inner loop's last statement leaves it."""
    require(fault.message == "by-batch")
    line = files.at(fault.site).own_line()
    code, loop = line.code, expect(line.outer.outer.node, cst.For)
    require(loop.body.body[-1] is line.node and not loop.orelse)
    span = code.span(line.node)
    require(span.row == span.end_row)
    return Proposal("by-epoch", [code.reindent(line.node, code.indent(loop))])
