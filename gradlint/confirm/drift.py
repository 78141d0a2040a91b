"""Weights that DDP should keep the same on all ranks, and that differ between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gradlint.core.catalog import rule
from gradlint.core.finding import Severity, Span
from gradlint.core.observation import Checksums, Observation, Trace, Weight
from gradlint.core.text import counted, listed

KNOWN_CAUSES = ("GL804", "GL805")


def drift(traces: Sequence[Trace]) -> Iterator[Observation]:
    if any(each.code in KNOWN_CAUSES and each.finding for trace in traces for each in trace.observations):
        return
    by_name: dict[str, dict[int, Checksums]] = defaultdict(dict)
    for trace in traces:
        for each in trace.checksums if trace.rank is not None else ():
            by_name[each.name][trace.rank or 0] = each
    groups: dict[tuple[Span, str], list[tuple[str, int, tuple[int, ...]]]] = defaultdict(list)
    for name, ranks in by_name.items():
        sums = list(ranks.values())
        steps = sorted(set.intersection(*(set(each.by_step) for each in sums)))
        apart = [step for step in steps if len({each.by_step[step] for each in sums}) > 1]
        if apart and apart[-1] == steps[-1]:
            # One that was never the same may be each rank's own share, as of a very large classifier.
            message = "inside" if sums[0].is_wrapped else "own" if apart[0] == steps[0] else "outside"
            span = max(sums, key=lambda each: each.is_written).span
            groups[span, message].append((name, apart[0], tuple(ranks)))
    for (span, message), found in groups.items():
        names, (_, step, seen_by) = [name for name, _, _ in found], found[0]
        evidence = f"{counted(len(names), 'weight')} ({listed(names)}) differed after step {step}"
        finding = rule("GL913").finding(message, span, Severity.NOTE if message == "own" else None)
        yield Observation("GL913", Weight.FAULT, evidence, (span,), finding, ranks=seen_by)
