"""The loss's terms as HTML, each cut linked to its line."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradlint.core.finding import Finding, Span
from gradlint.core.observation import LossTerm
from gradlint.report import losses, markup, words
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
    outcome, source, anchor = marked([losses.outcome(term)]), _quoted(term.span), markup.new_id()
    if cut := term.cut:
        card = next((key for key, finding in cards.items() if finding.span.shares_a_row(cut)), anchor)
        link = f'<a href="#{card}" style="text-decoration:underline">{markup.text(words.place(cut))}</a>'
        outcome += f" at {link}"
        quoted = f'<div id="{anchor}">{_quoted(cut, markup.FAULTY)}</div>'
        source = quoted if cut.shares_a_row(term.span) and cut.column >= term.span.column else source + quoted
    return (
        '<div style="display:flex;gap:1em;border-top:1px solid #8883;padding:.25em 0">'
        f'<div style="flex:0 0 14em;overflow-wrap:break-word;min-width:0">{outcome}</div>'
        f'<div style="min-width:0">{source}</div></div>'
    )


def _quoted(span: Span, emphasis: str = "") -> str:
    return (
        f'<div><span style="opacity:.8">{markup.text(words.place(span))}</span> &nbsp;'
        f'<tt style="white-space:pre-wrap">{markup.line(span, emphasis)}</tt></div>'
    )
