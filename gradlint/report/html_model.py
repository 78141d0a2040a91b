"""The model as HTML: a chart of gradient size by layer, and a folding tree.

JupyterLab strips scripts, style sheets and SVG from untrusted output, so there are only inline styles.
"""

from __future__ import annotations

from collections.abc import Iterable

from gradlint.core.observation import Status
from gradlint.report import gradients, marks, markup, tree, words
from gradlint.report.gradients import Scale
from gradlint.report.tree import ModelPart, Parameters

MOST_PARTS = 100
MOST_STATE_PARTS = 300
MOST_LAYERS = 48
MOST_MEMBERS = 16
NAME_WIDTH = 60
CHART_HEIGHT = 56
GLYPH_HEIGHT = 22
ROW = "border-top:1px solid #8883;overflow:hidden"


def model(parameters: Parameters, most: int = MOST_PARTS) -> str:
    root, left_out = tree.limited(tree.build(parameters), most)
    scale, is_measured = Scale.of(parameters), gradients.largest(parameters) is not None
    columns = _columns("status", "values", "<nobr>largest gradient</nobr>" if is_measured else "", "")
    return (
        f'<div style="margin:1em 0"><b>Parameters</b> &nbsp;{marked(marks.tally(root.statuses))}'
        f"{_chart(parameters, scale) if is_measured else ''}"
        f'<div style="margin-top:.5em;overflow-x:auto"><div style="min-width:50em;line-height:1.8">'
        f'<div style="opacity:.8;overflow:hidden">{markup.text(root.name, NAME_WIDTH)}{columns}</div>'
        f"{''.join(_part(part, scale) for part in root.children)}</div></div>"
        f"{words.left_out(left_out) if left_out else ''}</div>"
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


def _part(part: ModelPart, scale: Scale) -> str:
    statuses, rest = marks.brief(part.statuses)
    size = sum(parameter.size for parameter in part.parameters)
    columns = _columns(
        marked(statuses) + rest,
        words.amount(size) if size else "",
        gradients.figure(gradients.largest(part.parameters)),
        _bar(part, scale),
    )
    repeats = f" <b>x{part.repeats}</b>" if part.repeats > 1 else ""
    row = f"{markup.text(part.name, NAME_WIDTH)}{repeats} {columns}"
    if not part.children:
        return f'<div style="{ROW};padding-left:1.06em">{row}</div>'
    return (
        f"<details{' open' if part.hides_trouble else ''}>"
        f'<summary style="{ROW};cursor:pointer">{row}</summary>'
        f'<div style="margin-left:1.2em">{"".join(_part(child, scale) for child in part.children)}</div>'
        "</details>"
    )


def _columns(status: str, size: str, gradient: str, bar: str) -> str:
    return (
        f'<span style="float:right;display:flex"><span style="width:19em">{status}</span>'
        f'<span style="width:4.5em">{size}</span><span style="width:4.8em">{gradient}</span>'
        f'<span style="width:10em">{bar}</span></span>'
    )


def _bar(part: ModelPart, scale: Scale) -> str:
    colour = _colour(part)
    if sparkline := scale.sparkline(part.members, MOST_MEMBERS):
        return f'<tt style="color:{colour}">{sparkline}</tt>'
    share = scale.share(gradients.largest(part.parameters))
    if share is None:
        return ""
    return f'<div style="margin-top:.6em;border-top:.6em solid {colour};width:{max(share, 0.02):.0%}"></div>'


def _chart(parameters: Parameters, scale: Scale) -> str:
    layers = gradients.layers(parameters, MOST_LAYERS)
    first, last = (markup.text(layer.name, NAME_WIDTH) for layer in (layers[0], layers[-1]))
    ends = "display:flex;justify-content:space-between;opacity:.8"
    return (
        f'<div style="margin-top:.5em;opacity:.8">Largest gradient by layer ({scale})</div>'
        f'<div style="max-width:{max(3 * len(layers), 20)}em">'
        f'<div style="display:flex;align-items:flex-end;gap:2px;height:{CHART_HEIGHT + GLYPH_HEIGHT}px;'
        f'text-align:center;border-bottom:1px solid #888">'
        f"{''.join(_column(layer, scale) for layer in layers)}</div>"
        f'<small style="{ends}"><span>{first}</span><span>{last if layers[1:] else ""}</span></small></div>'
    )


def _column(layer: ModelPart, scale: Scale) -> str:
    """A layer's bar. One that is not simply learning has its status's glyph on top."""
    gradient, status = gradients.largest(layer.parameters), marks.gravest(layer.statuses)
    share = scale.share(gradient)
    height = 0 if share is None else max(round(share * CHART_HEIGHT), 1)
    glyph = "" if height and status is Status.LEARNING else marks.MARKS[status].glyph
    title = f"{markup.text(layer.name, NAME_WIDTH)}: {status.value} {gradients.figure(gradient)}".rstrip()
    style = f"flex:1;color:{_colour(layer)};border-bottom:{height}px solid"
    return f'<b title="{title}" style="{style}">{glyph}</b>'


def _colour(part: ModelPart) -> str:
    return marks.MARKS[marks.gravest(part.statuses)].css
