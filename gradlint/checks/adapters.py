"""GL7xx: adapters that cannot learn."""

from collections.abc import Iterator, Sequence

from gradlint.checks.common import faults, related
from gradlint.core.catalog import rule
from gradlint.core.events import Event, Injection, Step
from gradlint.core.finding import Finding, Severity


def check(events: Sequence[Event]) -> Iterator[tuple[Finding, Event]]:
    bypassed = [
        (injection, target, target.bypassed_by)
        for injection in events
        if isinstance(injection, Injection)
        for target in injection.targets
        if target.bypassed_by
    ]
    for (injection, target, parent), _ in faults(
        bypassed, lambda f: f[1].site, lambda f: f[1].site, lambda _: 0
    ):
        alone = all(each.bypassed_by for each in injection.targets)
        steps = [
            Step(injection.site, "the adapters are injected here"),
            Step(parent, "this attention reads `out_proj.weight` and never calls `out_proj`"),
        ]
        finding = rule("GL701").finding(
            "target",
            target.site.span(),
            Severity.ERROR if alone else Severity.WARNING,
            related(steps),
            target=target.pattern,
            path=target.path,
            attention=target.path.rpartition(".")[0].rpartition(".")[2],
        )
        yield finding, injection
