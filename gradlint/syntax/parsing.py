"""libcst's work on one text: its small tree, or the positions of that tree's nodes."""

from __future__ import annotations

import re
from copy import copy
from dataclasses import fields, make_dataclass
from typing import Any, cast

import libcst as cst

from gradlint.syntax import errors, tree
from gradlint.syntax.lower import Lowering
from gradlint.syntax.outline import Refusal

INDENT = re.compile(r"^[ \t]+", re.MULTILINE)
DO_NOTHING: Any = {}.update  # it takes any keywords, and is quicker than a function of Python's
# A fifth of a parse would go into validating the parser's own nodes. No user's program runs beside this.
cst.CSTNode.__post_init__ = DO_NOTHING  # type: ignore[method-assign]
# Over half of a tree's nodes are these. Only positions need them.
LAYOUT = {
    kind.__name__: kind
    for kind in (
        *(cst.SimpleWhitespace, cst.ParenthesizedWhitespace, cst.TrailingWhitespace, cst.Newline),
        *(cst.EmptyLine, cst.Comment, cst.Dot, cst.Comma, cst.AssignEqual, cst.Colon),
        *(cst.LeftSquareBracket, cst.RightSquareBracket, cst.LeftParen, cst.RightParen),
        *(cst.LeftCurlyBrace, cst.RightCurlyBrace),
    )
}
# Most of the rest are these. As frozen dataclasses they take three times as long to make.
COMMON: tuple[type, ...] = (
    *(cst.Name, cst.Attribute, cst.Arg, cst.Call, cst.SimpleString, cst.Integer, cst.Param),
    *(cst.SimpleStatementLine, cst.Assign, cst.AssignTarget, cst.IndentedBlock, cst.If, cst.Expr),
    *(cst.Subscript, cst.SubscriptElement, cst.Index, cst.Element, cst.BinaryOperation),
    *(cst.FunctionDef, cst.Parameters, cst.Annotation, cst.Comparison, cst.ComparisonTarget, cst.Return),
    *(cst.Tuple, cst.List, cst.DictElement, cst.FormattedStringText, cst.ImportAlias),
)


def _thaw(kind: Any) -> None:
    twin: Any = make_dataclass(
        kind.__name__, [(f.name, Any, copy(f)) for f in fields(kind)], eq=False, repr=False
    )
    kind.__init__ = twin.__init__
    kind.__setattr__, kind.__delattr__ = object.__setattr__, object.__delattr__


for each in COMMON:
    _thaw(each)


def lowered(text: str, origin: tree.Origin, bodies: list[tree.Body]) -> tree.Block:
    """`bodies` take the place of those of the outermost functions."""
    return Lowering(origin, bodies).block(_parse_without_layout(_with_spaces(text)))


def words(text: str) -> list[str]:
    """The names, attributes and short strings of a text that may not be valid. Raises `Refusal`."""
    lowering = Lowering(cast(tree.Origin, None), [])
    try:
        block = lowering.block(cst.parse_module(text))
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

    module, lowering = cst.parse_module(_with_spaces(text)), Lowering(origin, [])
    lowering.block(module)
    ranges = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
    found = (ranges[source] for source in lowering.sources)
    return [(r.start.line, r.start.column, r.end.line, r.end.column) for r in found]


def _with_spaces(text: str) -> str:
    """libcst refuses some mixed indents. Python accepts only those in which a tab may count as one space."""
    return INDENT.sub(lambda found: " " * len(found[0]), text) if "\t" in text else text


def _parse_without_layout(text: str) -> cst.Module:
    """The parser looks each class up in libcst's namespace, and so puts None in the place of these."""
    try:
        vars(cst).update(dict.fromkeys(LAYOUT, DO_NOTHING))
        return cst.parse_module(text)
    finally:
        vars(cst).update(LAYOUT)
