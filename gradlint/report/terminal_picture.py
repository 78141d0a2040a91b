"""The model's tree and the loss's terms as lines of text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from click import style, unstyle

from gradlint.core.finding import Span
from gradlint.core.observation import LossTerm, Status
from gradlint.core.text import counted
from gradlint.report import gradients, losses, marks, patterns, tree, words
from gradlint.report.tree import ModelPart, Parameters

MOST_STATE_PARTS = 150
MOST_TERMS = 8
MOST_LAYERS = 48
MOST_MEMBERS = 16
NAME_WIDTH = 44
PATTERN_WIDTH = 100
SOURCE_WIDTH = 60
ASSIGNED = re.compile(r"[\w.]+ *= *")


def model(parameters: Parameters) -> list[str]:
    """The tree, unfolded only as far as the trouble; or patterns, where that would hide what trains."""
    root = tree.build(parameters)
    if patterns.are_needed(root):
        return _overview(root) + _drawn(*patterns.build(root), PATTERN_WIDTH)
    rows = _drawn(tree.folded(root), 0, NAME_WIDTH) if root.has_trouble else []
    return _overview(root) + rows


def state(parameters: Parameters, notes: Sequence[str] = ()) -> list[str]:
    """The tree, unfolded down to each parameter."""
    root = tree.build(parameters)
    lines, most = [*_overview(root), *map(words.shown, notes)], MOST_STATE_PARTS
    if patterns.are_needed(root):
        lines += [*_drawn(*patterns.build(root), PATTERN_WIDTH), "", style("the whole tree:", bold=True)]
        most = int(most * patterns.TREE_SHARE)
    return lines + _drawn(*tree.limited(root, most), NAME_WIDTH)


def terms(every: Sequence[LossTerm]) -> list[str]:
    if not any(map(losses.is_dead, every)):
        alive = f"{counted(losses.total(set(every)), 'term')}, none cut"
        return [f"{style('loss:', bold=True)} {_marked([(Status.LEARNING, alive)])}"] if every else []
    shown, note = losses.group(every, MOST_TERMS)
    lines = []
    for loss in shown:
        lines.append(f"{style('loss:', bold=True)} back-propagated at {_place(loss.backward)}")
        rows = []
        for term in loss.terms:
            rows.append([f"  {_marked([losses.outcome(term)])}", _place(term.span), _source(term.span)])
            if term.cut:
                rows.append(["    cut at", _place(term.cut), _source(term.cut)])
        lines += _table(rows)
    return [*lines, note] if note else lines


def _overview(root: ModelPart) -> list[str]:
    lines = [f"{style('parameters:', bold=True)} {_marked(marks.tally(root.statuses))}"]
    scale, layers = gradients.Scale.of(root.parameters), gradients.layers(root.parameters, MOST_LAYERS)
    if sparkline := scale.sparkline([layer.parameters for layer in layers], MOST_LAYERS):
        lines.append(f"{style('gradient by layer:', bold=True)} {sparkline}  ({scale})")
    return lines


def _drawn(root: ModelPart, left_out: int, width: int) -> list[str]:
    rows = _rows(root, "", gradients.Scale.of(root.parameters), width)
    name = [words.shown(root.name, NAME_WIDTH)] if root.name else []
    note = [words.left_out(left_out)] if left_out else []
    return [*name, *_table(list(rows)), *note]


def _rows(parent: ModelPart, indent: str, scale: gradients.Scale, width: int) -> Iterator[list[str]]:
    for part in parent.children:
        branch, trunk = ("└ ", "  ") if part is parent.children[-1] else ("├ ", "│ ")
        name = words.shown(part.name, width) + (f" x{part.repeats}" if part.repeats > 1 else "")
        statuses, rest = marks.brief(part.statuses)
        yield [
            indent + branch + name,
            _marked(statuses) + rest,
            gradients.figure(gradients.largest(part.parameters)),
            scale.sparkline(part.members or [part.parameters], MOST_MEMBERS),
        ]
        yield from _rows(part, indent + trunk, scale, width)


def _marked(statuses: Iterable[tuple[Status, str]]) -> str:
    return "  ".join(
        style(f"{marks.MARKS[status].glyph} {text}", fg=marks.MARKS[status].ansi) for status, text in statuses
    )


def _place(span: Span) -> str:
    return words.shown(words.place(span))


def _source(span: Span) -> str:
    """Only the span's own text, unless its line does no more than give that a name."""
    line = span.line.strip()
    is_named = ASSIGNED.fullmatch(line.removesuffix(span.excerpt)) and len(line) <= SOURCE_WIDTH
    return words.shown(line if is_named else span.excerpt, SOURCE_WIDTH)


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(len(unstyle(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return [
        "  ".join(c + " " * (width - len(unstyle(c))) for c, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]
