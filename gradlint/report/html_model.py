"""The model as HTML: a chart of gradient size by layer, and a folding tree.

JupyterLab strips scripts, style sheets and SVG from untrusted output, so there are only inline styles.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from gradlint.core.observation import Status
from gradlint.report import gradients, marks, markup, patterns, tree, words
from gradlint.report.gradients import Scale
from gradlint.report.tree import ModelPart, Parameters

MOST_PARTS = 100
MOST_STATE_PARTS = 300
MOST_LAYERS = 48
MOST_MEMBERS = 16
NAME_WIDTH = 60
PATTERN_WIDTH = 200
CHART_HEIGHT = 56
GLYPH_HEIGHT = 22
# The widths of the columns, in em.
ONE_STATUS, TWO_STATUSES = 11, 19
SIZE_WIDTH, FIGURE_WIDTH, BAR_WIDTH = 4, 5, 9
ROW = "border-top:1px solid #8883;overflow:hidden"


def model(parameters: Parameters, most: int = MOST_PARTS, notes: Sequence[str] = ()) -> str:
    root = tree.build(parameters)
    scale = None if gradients.largest(parameters) is None else Scale.of(parameters)
    nested = _Table(scale, TWO_STATUSES, NAME_WIDTH)
    if patterns.are_needed(root):
        listed, left_out = patterns.build(root)
        flat = _Table(scale, TWO_STATUSES if left_out else ONE_STATUS, PATTERN_WIDTH)
        rows = (
            f"{flat.drawn(listed, left_out)}"
            f'<details><summary style="{ROW};cursor:pointer">The whole tree</summary>'
            f"{nested.drawn(*tree.limited(root, int(most * patterns.TREE_SHARE)))}</details>"
        )
    else:
        rows = nested.drawn(*tree.limited(root, most))
    return (
        f'<div style="margin:1em 0"><b>Parameters</b> &nbsp;{marked(marks.tally(root.statuses))}'
        f"{markup.sentences(notes)}{_chart(root, scale) if scale else ''}"
        f'<div style="margin-top:.5em;line-height:1.8">{rows}</div></div>'
    )


def marked(statuses: Iterable[tuple[Status, str]]) -> str:
    """The words keep the page's own colour, which is readable in any theme."""
    badges = []
    for status, text in statuses:
        glyph, _, colour = marks.MARKS[status]
        badge = f'<b style="color:{colour}">{glyph}</b> {text}'
        if status in marks.TROUBLE:
            badge = f'<b style="background:{colour}22;padding:1px 5px;border-radius:4px">{badge}</b>'
        badges.append(f"<nobr>{badge}</nobr>")
    return "&nbsp; ".join(badges)


@dataclass(frozen=True)
class _Table:
    """Rows of parts. Where a row has no room, its columns go below its name."""

    scale: Scale | None  # None if no gradient was measured
    status_width: int
    name_width: int

    def drawn(self, root: ModelPart, left_out: int) -> str:
        titles = self._columns("status", "values", "largest gradient", "")
        return (
            f'<div style="opacity:.8;overflow:hidden">{markup.text(root.name, NAME_WIDTH)} {titles}</div>'
            f"{''.join(map(self._part, root.children))}{words.left_out(left_out) if left_out else ''}"
        )

    def _part(self, part: ModelPart) -> str:
        statuses, rest = marks.brief(part.statuses)
        size = sum(parameter.size for parameter in part.parameters)
        columns = self._columns(
            marked(statuses) + rest,
            words.amount(size) if size else "",
            gradients.figure(gradients.largest(part.parameters)),
            _bar(part, self.scale) if self.scale else "",
        )
        repeats = f" <b>x{part.repeats}</b>" if part.repeats > 1 else ""
        row = f"{markup.text(part.name, self.name_width)}{repeats} {columns}"
        if not part.children:
            return f'<div style="{ROW};padding-left:1.06em">{row}</div>'
        return (
            f"<details{' open' if part.hides_trouble else ''}>"
            f'<summary style="{ROW};cursor:pointer">{row}</summary>'
            f'<div style="margin-left:1.2em">{"".join(map(self._part, part.children))}</div></details>'
        )

    def _columns(self, status: str, size: str, gradient: str, bar: str) -> str:
        cells = f'<span style="flex:1;min-width:7em">{status}</span>{_cell(size, SIZE_WIDTH)}'
        width = self.status_width + SIZE_WIDTH
        if self.scale:
            width += (both := FIGURE_WIDTH + BAR_WIDTH)
            cells += f'<nobr style="display:flex;width:{both}em">{_cell(gradient, FIGURE_WIDTH)}{bar}</nobr>'
        style = f"float:right;display:flex;flex-wrap:wrap;width:{width}em;max-width:100%"
        return f'<span style="{style}">{cells}</span>'


def _cell(text: str, width: int) -> str:
    return f'<span style="width:{width}em">{text}</span>'


def _bar(part: ModelPart, scale: Scale) -> str:
    colour = _colour(part)
    if sparkline := scale.sparkline(part.members, MOST_MEMBERS):
        return f'<tt style="color:{colour}">{sparkline}</tt>'
    share = scale.share(gradients.largest(part.parameters))
    if share is None:
        return ""
    width = BAR_WIDTH * max(share, 0.02)
    return f'<div style="margin-top:.6em;border-top:.6em solid {colour};width:{width:.1f}em"></div>'


def _chart(root: ModelPart, scale: Scale) -> str:
    inside = [replace(each, name=root.within(each.name)) for each in root.parameters]
    layers = gradients.layers(inside, MOST_LAYERS)
    first, last = (markup.text(layer.name, NAME_WIDTH) for layer in (layers[0], layers[-1]))
    ends = "display:flex;justify-content:space-between;gap:2em;opacity:.8"
    return (
        f'<div style="margin-top:.5em;opacity:.8">Largest gradient by layer ({scale})</div>'
        f'<div style="max-width:{max(3 * len(layers), 20)}em">'
        f'<div style="display:flex;align-items:flex-end;gap:2px;height:{CHART_HEIGHT + GLYPH_HEIGHT}px;'
        f'text-align:center;overflow:hidden;padding-right:.4em;border-bottom:1px solid #888">'
        f"{''.join(_column(layer, scale) for layer in layers)}</div>"
        f'<small style="{ends}"><span>{first}</span>'
        f'<span style="text-align:right">{last if layers[1:] else ""}</span></small></div>'
    )


def _column(layer: ModelPart, scale: Scale) -> str:
    """A layer's bar. One that is not simply learning has its status's glyph on top."""
    gradient, status = gradients.largest(layer.parameters), marks.gravest(layer.statuses)
    share = scale.share(gradient)
    height = 0 if share is None else max(round(share * CHART_HEIGHT), 1)
    glyph = "" if height and status is Status.LEARNING else marks.MARKS[status].glyph
    title = f"{markup.text(layer.name, NAME_WIDTH)}: {status.value} {gradients.figure(gradient)}".rstrip()
    style = f"flex:1;min-width:0;color:{_colour(layer)};border-bottom:{height}px solid"
    return f'<b title="{title}" style="{style}">{glyph}</b>'


def _colour(part: ModelPart) -> str:
    return marks.MARKS[marks.gravest(part.statuses)].css
