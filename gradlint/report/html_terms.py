"""The loss's terms as HTML, each cut linked to its line."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradlint.core.finding import Finding, Span
from gradlint.core.observation import LossTerm
from gradlint.report import losses, marks, markup, words
from gradlint.report.html_model import marked

MOST_TERMS = 16


def terms(every: Sequence[LossTerm], cards: Mapping[str, Finding]) -> str:
    """`cards` has the findings on the same page, by their ids."""
    shown, note = losses.group(every, MOST_TERMS)
    sections = [
        f'<div style="margin:1em 0"><b>Loss</b> &nbsp;back-propagated at {markup.place(loss.backward)}'
        f"{''.join(_term(term, cards) for term in loss.terms)}</div>"
        for loss in shown
    ]
    return "".join(sections) + (f"<div>{note}</div>" if note else "")


def _term(term: LossTerm, cards: Mapping[str, Finding]) -> str:
    lines = _quoted(f'<span style="opacity:.8">{_place(term.span)}</span>', term.span, _emphasis(term))
    if cut := term.cut:
        anchor = markup.new_id()
        target = next((key for key, finding in cards.items() if finding.span.shares_a_row(cut)), anchor)
        link = f'<a href="#{target}" style="text-decoration:underline">{_place(cut)}</a>'
        lines += f'<div id="{anchor}">{_quoted(f"cut at {link}", cut, markup.FAULTY)}</div>'
    return (
        '<div style="display:flex;flex-wrap:wrap;border-top:1px solid #8883;padding:.25em 0">'
        f'<div style="min-width:12em;padding-right:1em">{marked([losses.outcome(term)])}</div>'
        f'<div style="flex-grow:1;width:20em">{lines}</div></div>'
    )


def _emphasis(term: LossTerm) -> str:
    """Its own text stands out from its line, in the colour of its mark."""
    return f"background:{marks.MARKS[losses.outcome(term)[0]].css}44"


def _place(span: Span) -> str:
    return markup.text(words.place(span))


def _quoted(place: str, span: Span, emphasis: str) -> str:
    return f'<div>{place}&nbsp; <tt style="white-space:pre-wrap">{markup.line(span, emphasis)}</tt></div>'
