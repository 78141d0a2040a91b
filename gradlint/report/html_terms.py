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
    outcome, lines = marked([losses.outcome(term)]), [_quoted(term.span)]
    if cut := term.cut:
        anchor = markup.new_id()
        target = next((key for key, finding in cards.items() if finding.span.shares_a_row(cut)), anchor)
        outcome += f' at <a href="#{target}" style="text-decoration:underline">line {cut.row}</a>'
        quoted = f'<div id="{anchor}">{_quoted(cut, markup.FAULTY)}</div>'
        lines = [quoted] if losses.is_cut_on_its_line(term) else [*lines, quoted]
    return (
        '<div style="display:flex;border-top:1px solid #8883;padding:.25em 0">'
        f'<div style="width:14em;flex-shrink:0">{outcome}</div>'
        f'<div style="overflow-x:auto">{"".join(lines)}</div></div>'
    )


def _quoted(span: Span, emphasis: str = "font-weight:normal") -> str:
    return (
        f'<div><span style="opacity:.8">{markup.text(words.place(span))}</span>&nbsp; '
        f'<tt style="white-space:pre-wrap">{markup.line(span, emphasis)}</tt></div>'
    )
