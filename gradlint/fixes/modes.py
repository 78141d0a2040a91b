"""Fixes that put an evaluation in its mode, and training back in its own."""

from __future__ import annotations

import libcst as cst

from gradlint.checks.faults import Fault
from gradlint.fixes import arguments, names
from gradlint.fixes.code import Files, called, expect, is_dotted, require, walk
from gradlint.fixes.proposal import Proposal

LEAVES = (cst.Return, cst.Break, cst.Continue, cst.Yield)


def back_to_training(files: Files, fault: Fault) -> Proposal:
    """At the end of the block that evaluates."""
    place = files.at(fault.site)
    code, line = place.code, place.own_line()
    model = expect(expect(place.node, cst.Call).func, cst.Attribute).value
    require(fault.is_clear_cut and called(place.node) == "eval" and is_dotted(model))
    require(isinstance(line.outer.outer.node, cst.FunctionDef | cst.For | cst.While))
    block = expect(line.outer.node, cst.IndentedBlock).body
    *rest, last = block[block.index(expect(line.node, cst.SimpleStatementLine)) :]
    call = f"{code.text(model)}.train()"
    if isinstance(last, cst.SimpleStatementLine) and isinstance(last.body[0], cst.Return):
        require(not any(isinstance(each, cst.Call) and _has(each, model) for each in walk(last)))
        require(not _may_leave(*rest))
        return Proposal("train", [code.above(last, call)])
    require(not _may_leave(*rest, last))
    return Proposal("train", [code.below(last, call)])


def into_eval_mode(files: Files, fault: Fault) -> Proposal:
    if fault.message == "always":
        place = files.at(fault.site)
        method = expect(place.scope, cst.FunctionDef)
        require(method.name.value == "forward" and method.params.params)
        mode = f"{method.params.params[0].name.value}.training"
        return Proposal("tell", arguments.set_keyword(place, "training", mode, most_positional=2))
    require(fault.message == "training")
    switch, model = files.at(fault.way[0].site), fault.words["model"]
    code, block = switch.code, expect(switch.outer.outer.node, cst.With)
    calls = (each.func for each in walk(block) if isinstance(each, cst.Call))
    require(model in map(code.text, calls) and not _may_leave(block))
    return Proposal("eval", [code.above(block, f"{model}.eval()"), code.below(block, f"{model}.train()")])


def without_gradients(files: Files, fault: Fault) -> Proposal:
    """A string of several rows would change with its indent."""
    place = files.at(fault.site)
    code, loop = place.code, expect(place.outer.node, cst.For)
    span, step = code.span(loop), code.module.default_indent
    strings = (each for each in walk(loop) if isinstance(each, cst.SimpleString | cst.FormattedString))
    require(not any("\n" in code.text(each) for each in strings))
    require(not any(isinstance(each, cst.Yield | cst.Await) for each in walk(loop)))
    manager, imports = names.spelling(place, "torch.no_grad")
    opening = code.insert(span.row, 1, f"{code.indent(loop)}with {manager}():\n{step}")
    rows = (row for row in range(span.row + 1, span.end_row + 1) if code.chunk.rows[row - 1].strip())
    return Proposal("no-grad", [*imports, opening, *(code.insert(row, 1, step) for row in rows)])


def _may_leave(*statements: cst.CSTNode) -> bool:
    return any(isinstance(node, LEAVES) for each in statements for node in walk(each))


def _has(node: cst.CSTNode, part: cst.CSTNode) -> bool:
    return any(each.deep_equals(part) for each in walk(node))
