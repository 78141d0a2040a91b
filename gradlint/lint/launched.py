"""A script under the settings that its launches give it.

It has run with every setting open. What that run found only on a way that no launch takes fails nothing.

Launches that agree on every setting that the script asks about share one run. A script that has no launch,
and reads its settings from a file of the project, is also run with no arguments. That only adds findings.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gradlint import checks
from gradlint.analysis.domain.configured import Lessons
from gradlint.analysis.driver.index import Index
from gradlint.analysis.driver.units import Judge
from gradlint.analysis.libraries.semantics import LibrarySemantics
from gradlint.analysis.python.interpreter import Interpreter
from gradlint.core.finding import MOST_RELATED, Related, Severity, Span
from gradlint.lint.claims import Claims
from gradlint.lint.tasks import Claim, Outcome, Task
from gradlint.sources.documents import Chunk
from gradlint.sources.launch import Launch, kind_of

MOST_RUNS = 4  # of one script, besides one for each further kind of DeepSpeed launch


@dataclass
class Launched:
    task: Task
    index: Index
    lessons: Lessons
    read: Callable[[Path], list[Chunk]]
    failures: list[Exception]  # those of its runs are added

    def weigh(self, opened: Outcome, may_train: bool) -> Outcome:
        """Launches that all evaluate say nothing of how a script is started when it trains."""
        groups = list(self._groups())
        runs = [(group[0], claims) for group in groups or self._implied() if (claims := self._run(group))]
        is_covered = len(runs) == len(groups) > 0 and any(claims.trains >= may_train for _, claims in runs)
        ranks = _ranks([each for each in opened.claims if each.alone_in is None])
        launched, visits = list[Claim](), list(opened.visits)
        for launch, claims in runs:
            outcome = claims.outcome(self.read)
            visits += outcome.visits
            for claim in outcome.claims:
                is_news = claim.finding.severity.rank < ranks.get(_place(claim), len(Severity))
                launched.append(
                    _with(claim, launch, "with the settings of this launch") if is_news else claim
                )
        taken = _ranks(launched)

        def weighed(claim: Claim) -> Claim:
            is_taken = taken.get(_place(claim), len(Severity)) <= Severity.WARNING.rank
            if (
                is_taken
                or claim.alone_in
                or claim.needs_no_launch
                or not (is_covered and claim.finding.fails)
            ):
                return claim
            finding = replace(claim.finding, severity=Severity.POSSIBLE, fix=None)
            doubted = claim._replace(finding=finding, is_untaken=True)
            return _with(doubted, runs[0][0], "no launch has settings that lead to it")

        news = (
            each for each in launched if each.finding.severity.rank < ranks.get(_place(each), len(Severity))
        )
        return replace(opened, claims=[*map(weighed, opened.claims), *news], visits=visits)

    def _implied(self) -> list[list[Launch]]:
        script = self.task.script
        launch = Launch((), Span(str(script)), script, "", self.task.launches[0])
        return [[launch]] if self.lessons.reads_a_file else []

    def _groups(self) -> Iterator[list[Launch]]:
        """Launches that agree in all that the script asks about. Past the limit, the rest count as one."""
        kinds: dict[object, dict[object, list[Launch]]] = {}
        columns = list(self.lessons.distinctions)
        for number, launch in enumerate(self.index.launches(self.task.script)):
            answers = tuple(column[number] for column in columns)
            kinds.setdefault(kind_of(launch.zero), {}).setdefault(answers, []).append(launch)
        for alike in kinds.values():
            groups, apart = list(alike.values()), max(MOST_RUNS // len(kinds) - 1, 0)
            yield from groups[:apart]
            if rest := [launch for group in groups[apart:] for launch in group]:
                yield rest

    def _run(self, group: list[Launch]) -> Claims | None:
        """None if it failed, or if it turned out to have relied on settings that are rewritten."""
        task, changed = self.task, self.lessons.changed
        is_only_kind = len({kind_of(each) for each in task.launches}) == 1
        machine = Interpreter(self.index, LibrarySemantics(), task.script, group[0].zero, is_only_kind)
        machine.commands, machine.lessons = group, Lessons(changed=set(changed))
        claims = Claims(task, self.index, is_program=False)
        judge = Judge(self.index, machine, task.file, checks.concerns, claims.review)
        judge.judge_top_level()
        self.failures += judge.failures
        return None if judge.failures or machine.lessons.changed != changed else claims


def _place(claim: Claim) -> object:
    return claim.finding.code, claim.finding.span.order[:3]


def _ranks(claims: list[Claim]) -> dict[object, int]:
    """The gravest at each place."""
    ordered = sorted(claims, key=lambda each: -each.finding.severity.rank)
    return {_place(each): each.finding.severity.rank for each in ordered}


def _with(claim: Claim, launch: Launch, says: str) -> Claim:
    finding = claim.finding
    if not launch.span.line or any(each.span == launch.span for each in finding.related):
        return claim
    related = *finding.related[: MOST_RELATED - 1], Related(launch.span, says)
    return claim._replace(finding=replace(finding, related=related))
