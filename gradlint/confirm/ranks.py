"""Several ranks as one run: their traces on one machine, and their reports from several."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from gradlint.confirm import KIN
from gradlint.confirm.drift import drift
from gradlint.core.catalog import rule
from gradlint.core.finding import Finding, Severity, Span, Verdict, in_order
from gradlint.core.observation import Observation, Trace, Weight


def ranks_named(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-7 and 12"."""
    ranks = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    *others, last = (name for run in runs for name in ([f"{run[0]}-{run[-1]}"] if run[2:] else map(str, run)))
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(others)}{' and ' * bool(others)}{last}"


def _opening(ranks: Sequence[int]) -> str:
    return f"on {ranks_named(ranks)}, " if ranks else ""


def identity(finding: Finding) -> tuple[str, Span, str]:
    return finding.code, finding.span, finding.message if finding.code.startswith("GL0") else ""


def merged_traces(traces: Sequence[Trace]) -> Trace:
    """What several ranks saw counts once, in the lowest rank's words."""
    traces = sorted(traces, key=lambda trace: (trace.rank is None, trace.rank))
    first: dict[object, Observation] = {}
    seen_by: dict[object, set[int]] = defaultdict(set)
    for trace in traces:
        for each in trace.observations:
            about = (
                identity(each.finding)
                if each.finding
                else (each.code, each.spans, each.through, each.subject)
            )
            first.setdefault(key := (each.rank, about), each)
            seen_by[key].update([] if trace.rank is None else [trace.rank])
    observations = [
        replace(each, ranks=(ranks := tuple(sorted(seen_by[key]))), evidence=_opening(ranks) + each.evidence)
        for key, each in first.items()
    ]
    observations += [replace(each, evidence=_opening(each.ranks) + each.evidence) for each in drift(traces)]
    if finished := [each.rank for each in traces if each.has_finished and each.rank is not None]:
        observations = [_abandoned(each, finished) if each.code == "GL803" else each for each in observations]
    return replace(
        max(traces, key=lambda trace: (trace.is_judged, bool(trace.parameters))),
        observations=observations,
        backward_passes=max(trace.backward_passes for trace in traces),
        steps=max(trace.steps for trace in traces),
        ran=list(dict.fromkeys(span for trace in traces for span in trace.ran)),
        gaps=list(dict.fromkeys(gap for trace in traces for gap in trace.gaps)),
        is_judged=any(trace.is_judged for trace in traces),
    )


def _abandoned(waiting: Observation, finished: list[int]) -> Observation:
    """A rank waited for others that did not crash, but came to their end."""
    finding = rule("GL803").finding("one-rank", waiting.spans[0], name=waiting.subject)
    evidence = f"{waiting.evidence}; {ranks_named(finished)} ran to the end"
    return replace(waiting, weight=Weight.FAULT, finding=finding, evidence=evidence)


def merged_reports(reports: Sequence[tuple[int, list[Finding]]], place: Span) -> list[Finding]:
    """Each comes with the rank that wrote it. A note on ranks that are missing is put at `place`."""
    groups: list[list[Finding]] = []
    of_rank_0: list[list[Finding]] = []
    group_of: dict[object, list[Finding]] = {}
    for rank, findings in sorted(reports, key=lambda report: report[0]):
        for finding in findings:
            if (key := identity(finding)) not in group_of:
                # Only rank 0 has the linter's findings, which may name another line of the same fault.
                kin = (each for each in of_rank_0 if rank and _is_the_same_fault(each[0], finding))
                group = group_of[key] = next(kin, [])
                if not group:
                    groups.append(group)
                    of_rank_0 += [] if rank else [group]
            is_own_note = finding.code == "GL005" and rank and not finding.ranks
            group_of[key].append(replace(finding, ranks=(rank,)) if is_own_note else finding)
    found = list(map(_joined, groups))
    present = {rank for rank, _ in reports}
    if missing := set(range(max(present))) - present:
        note = rule("GL005").finding("gap", place, gap=f"no report of {ranks_named(missing)} was given")
        found.append(replace(note, verdict=Verdict.INCONCLUSIVE))
    return in_order(found)


def _is_the_same_fault(known: Finding, other: Finding) -> bool:
    if not (other.fails and other.verdict is Verdict.CONFIRMED):
        return False
    is_kin = known.code == other.code or any({known.code, other.code} <= codes for codes in KIN)
    return is_kin and any(map(other.span.shares_a_row, known.spans))


def _joined(group: list[Finding]) -> Finding:
    """One rank that confirms a finding outweighs any that do not."""
    telling = [each for each in group if each.verdict is Verdict.CONFIRMED] or group
    best = min(telling, key=lambda each: each.severity.rank)
    telling = [each for each in telling if each.fails or not best.fails]
    ranks = tuple(sorted({rank for each in telling for rank in each.ranks}))
    evidence = _opening(ranks) + (best.evidence or "").removeprefix(_opening(best.ranks))
    words = group[0] if group[0].severity.rank <= min(best.severity.rank, Severity.WARNING.rank) else best
    return replace(words, verdict=best.verdict, evidence=evidence.removesuffix(", ") or None, ranks=ranks)
