"""libcst's work on one text: its small tree, or the positions of that tree's nodes."""

from __future__ import annotations

from typing import cast

import libcst as cst

from gradlint.syntax import errors, tree
from gradlint.syntax.lower import Lowering
from gradlint.syntax.outline import Refusal


def lowered(text: str, origin: tree.Origin, bodies: list[tree.Body]) -> tree.Block:
    """`bodies` take the place of those of the outermost functions."""
    return Lowering(origin, bodies).block(_parse(text))


def words(text: str) -> list[str]:
    """The names, attributes and short strings of a text that may not be valid. Raises `Refusal`."""
    lowering = Lowering(cast(tree.Origin, None), [])
    try:
        block = lowering.block(_parse(text))
    except RecursionError:
        raise Refusal(1, "it is nested too deeply") from None
    except errors.REFUSALS as error:
        raise Refusal(*errors.explain(text, error)) from None
    defined = (
        node.name for node in tree.descend(block) if isinstance(node, (tree.FunctionDef, tree.ClassDef))
    )
    return sorted({*lowering.words, *defined})


def positions(text: str, origin: tree.Origin) -> list[tuple[int, int, int, int]]:
    """For each serial in turn: the row and column of the start, and of the end."""
    from libcst.metadata import MetadataWrapper, PositionProvider

    module, lowering = _parse(text), Lowering(origin, [])
    lowering.block(module)
    ranges = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
    found = (ranges[source] for source in lowering.sources)
    return [(r.start.line, r.start.column, r.end.line, r.end.column) for r in found]


def _parse(text: str) -> cst.Module:
    """A fifth of a parse would go into validating the parser's own nodes."""
    validate = cst.CSTNode.__post_init__
    cst.CSTNode.__post_init__ = lambda self: None  # type: ignore[method-assign]
    try:
        return cst.parse_module(text)
    finally:
        cst.CSTNode.__post_init__ = validate  # type: ignore[method-assign]
