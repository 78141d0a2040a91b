"""Finds the name under which a file has imported a library's function or module."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst
from libcst.helpers import get_full_name_for_node

from gradlint.core.finding import Edit
from gradlint.fixes.code import NodeInTree, ParsedChunk, require, walk


def spelling(place: NodeInTree, qualified: str) -> tuple[str, list[Edit]]:
    """What to write for a name at this place, and the import that it needs, if any."""
    code = place.code
    top = next(each.node for each in place.way_out(cst.Module) if each.outer.node is code.module)
    earlier = code.module.body[: code.module.body.index(top)]
    statements = [*_earlier_cells(code), *earlier]
    imported = {name: target for each in statements for name, target in _imports(each)}
    usable = [name for name, target in imported.items() if f"{qualified}.".startswith(f"{target}.")]
    if name := max(usable, key=lambda each: len(imported[each]), default=""):
        require_unshadowed(code, name)
        return name + qualified.removeprefix(imported[name]), []
    package = qualified.partition(".")[0]
    require(package not in imported)
    require_unshadowed(code, package)
    if last := next((each for each in reversed(earlier) if any(_imports(each))), None):
        return qualified, [
            code.insert(code.span(last).end_row + 1, 1, f"{code.indent(last)}import {package}\n")
        ]
    require(not getattr(top, "decorators", ()))
    return qualified, [code.above(top, f"import {package}")]


def require_unshadowed(code: ParsedChunk, name: str) -> None:
    """Nothing in the file but an import binds the name."""
    for chunk in code.file.chunks:
        # Most files have no binding, and to look at the text first saves a walk.
        if re.search(rf"(?<![\w.]){name}\s*[=,:)]|(as|def|class|for)\s+{name}\b", chunk.python):
            module = code.file.code(chunk).module
            require(not any(name in bound_by(node) for node in walk(module)))


def bound_by(node: cst.CSTNode) -> set[str]:
    """The names that an assignment, loop, parameter, definition or `with` binds."""
    match node:
        case (
            cst.AssignTarget()
            | cst.AnnAssign()
            | cst.AugAssign()
            | cst.For()
            | cst.CompFor()
            | cst.NamedExpr()
        ):
            return _targets(node.target)
        case cst.Param() | cst.FunctionDef() | cst.ClassDef():
            return {node.name.value}
        case cst.WithItem(asname=cst.AsName(name=target)):
            return _targets(target)
    return set()


def _targets(node: cst.CSTNode) -> set[str]:
    if isinstance(node, cst.Tuple | cst.List):
        return {name for each in node.elements for name in _targets(each.value)}
    return {node.value} if isinstance(node, cst.Name) else set()


def _earlier_cells(code: ParsedChunk) -> Iterator[cst.CSTNode]:
    """A cell that writes a file shares no names with the others."""
    if code.chunk.writes:
        return
    chunks = code.file.chunks
    for chunk in chunks[: chunks.index(code.chunk)]:
        if "import" in chunk.python and not chunk.writes:
            try:
                yield from code.file.code(chunk).module.body
            except cst.ParserSyntaxError:
                continue


def _imports(statement: cst.CSTNode) -> Iterator[tuple[str, str]]:
    """Each name that a statement imports, and what it stands for."""
    if not isinstance(statement, cst.SimpleStatementLine):
        return
    for each in statement.body:
        if isinstance(each, cst.Import):
            for alias in each.names:
                package = alias.evaluated_name.partition(".")[0]
                yield (
                    (alias.evaluated_alias, alias.evaluated_name)
                    if alias.evaluated_alias
                    else (package, package)
                )
        elif isinstance(each, cst.ImportFrom) and not isinstance(each.names, cst.ImportStar):
            module = "." * len(each.relative) + (get_full_name_for_node(each.module or "") or "")
            for alias in each.names:
                yield alias.evaluated_alias or alias.evaluated_name, f"{module}.{alias.evaluated_name}"
