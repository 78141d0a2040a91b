"""libcst's work on one text: its small tree, or the positions of that tree's nodes. Both come as JSON."""

from __future__ import annotations

import json

import libcst as cst

from gradlint.syntax import errors, nesting, packing
from gradlint.syntax.lower import Lowering

TOO_DEEP = f"it is nested more than {nesting.DEEPEST:,} levels deep"


def skip_validation() -> None:
    """A fifth of a parse goes into checking the parser's own nodes. Only for a process that edits none."""
    cst.CSTNode.__post_init__ = lambda self: None  # type: ignore[method-assign]


def parse(text: str) -> str:
    """The packed tree; or an object with the `row` and the `cause` of a refusal."""
    if row := nesting.too_deep_at(text):
        return json.dumps({"row": row, "cause": TOO_DEEP})
    lowering = Lowering()
    try:
        body = lowering.block(cst.parse_module(text))
    except RecursionError:
        return json.dumps({"row": 1, "cause": "it is nested too deeply"})
    except errors.REFUSALS as error:
        row, cause = errors.explain(text, error)
        return json.dumps({"row": row, "cause": cause})
    return packing.pack(lowering.nodes, body, frozenset(lowering.words), lowering.bodies)


def positions(text: str) -> str:
    """For each serial in turn: the line and column of the start, and of the end."""
    from libcst.metadata import MetadataWrapper, PositionProvider

    module, lowering = cst.parse_module(text), Lowering()
    lowering.block(module)
    ranges = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
    found = (ranges[source] for source in lowering.sources)
    return json.dumps([(r.start.line, r.start.column, r.end.line, r.end.column) for r in found])
