"""Compares the linter's findings with a run's observations, and gives each a verdict.

An observation is matched to a finding by its code and its line. Rules that share a symptom are kin, so one
fault gives one finding even where the linter and the tracer would name it differently.
"""

from __future__ import annotations

from dataclasses import replace

from gradlint.core.catalog import CUT_CODES, rule
from gradlint.core.finding import Finding, Related, Severity, Span, Verdict, in_order
from gradlint.core.observation import Observation, Trace, Weight
from gradlint.core.survey import Survey

# Rules that share a symptom. The two halves may name different ones for the same line.
KIN = (
    {*CUT_CODES.values(), "GL106", "GL110", "GL204", "GL308"},
    {"GL106", "GL301", "GL702", "GL704"},
    {"GL301", "GL307"},
    {"GL302", "GL303", "GL304", "GL305", "GL805"},
    {"GL306", "GL308", "GL703", "GL806"},
    {"GL401", "GL402", "GL403", "GL404", "GL405"},
    {"GL501", "GL510"},
    {"GL501", "GL907"},
    {"GL509", "GL908"},
    {"GL904", "GL905"},
    {"GL502", "GL503"},
    {"GL601", "GL602", "GL603", "GL604"},
)
GUESSES = ("GL401", "GL402")  # the source may not show why a `.grad` is None, and the run does
# A warning of these is about some path or launch, which one harmless run does not rule out.
CONDITIONAL = ("GL401", "GL403", "GL505", "GL702")


def judge(survey: Survey, trace: Trace) -> list[Finding]:
    """Give each static finding a verdict, and add the faults that only the run showed."""
    findings: list[Finding] = []
    claimed: set[Observation] = set()
    # A fault at one finding's own line says nothing of another whose way only leads past it.
    owned = {seen for seen in trace.observations if any(_is_at(seen, each) for each in survey.findings)}
    for finding in survey.findings:
        about = [each for each in trace.observations if _bears_on(each, finding)]
        about = [each for each in about if each not in owned or _is_at(each, finding)]
        findings.append(finding if finding.code.startswith("GL0") else _with_verdict(finding, about, trace))
        claimed.update(about)
    for observation in trace.observations:
        if observation.finding and observation not in claimed:
            findings.append(_confirmed(_with_freeze(observation, survey), observation))
    return in_order(dict.fromkeys([*findings, *_unseen(trace, findings)]))


def _bears_on(observation: Observation, finding: Finding) -> bool:
    def touches(span: Span) -> bool:
        return any(span.shares_a_row(place) for place in finding.spans)

    if observation.code != finding.code and not _is_kin(observation, finding):
        return False
    if observation.through and not touches(observation.through):
        return False
    if not observation.spans:
        return observation.subject in finding.message
    is_evidence = observation.weight in (Weight.FAULT, Weight.SYMPTOM)
    return any(map(touches if is_evidence else finding.span.shares_a_row, observation.spans))


def _is_at(observation: Observation, finding: Finding) -> bool:
    is_there = observation.finding and any(map(finding.span.shares_a_row, observation.spans))
    return bool(is_there) and _bears_on(observation, finding)


def _is_kin(observation: Observation, finding: Finding) -> bool:
    if not any({observation.code, finding.code} <= codes for codes in KIN):
        return False
    if observation.code in CUT_CODES.values():  # the code says how the graph is cut; the symptom is the same
        return bool(observation.spans) and observation.weight in (Weight.FAULT, Weight.SYMPTOM)
    return observation.finding is not None and (observation.finding.fails or bool(observation.spans))


def _with_verdict(finding: Finding, about: list[Observation], trace: Trace) -> Finding:
    seen = min(about, key=lambda each: (each.rank, each.code != finding.code), default=None)
    if seen and seen.weight in (Weight.FAULT, Weight.SYMPTOM):
        return _confirmed(_settled(finding, seen), seen)
    here = [each for each in about if each.spans]
    is_conditional = finding.code in CONDITIONAL and finding.severity is Severity.WARNING
    if here and not is_conditional and all(each.weight is Weight.HARMLESS for each in here):
        return replace(finding, verdict=Verdict.REFUTED, evidence=here[0].evidence)
    if about:
        return replace(finding, verdict=Verdict.INCONCLUSIVE, evidence=(here or about)[0].evidence)
    if any(map(finding.span.shares_a_row, trace.ran)):
        return replace(finding, verdict=Verdict.INCONCLUSIVE, evidence="it ran, and its symptom was not seen")
    verdict = Verdict.INCONCLUSIVE if trace.gaps else Verdict.NOT_RUN
    return replace(finding, verdict=verdict, evidence="the traced run was not seen to reach this")


def _settled(finding: Finding, seen: Observation) -> Finding:
    """What the run showed replaces what the source could only guess."""
    is_guess = finding.code in GUESSES or finding.severity is Severity.POSSIBLE
    if seen.finding and seen.finding.fails and seen.code != finding.code and is_guess:
        return seen.finding
    if finding.severity is not Severity.POSSIBLE:
        return finding
    if seen.finding and seen.finding.fails:
        return replace(finding, severity=seen.finding.severity, message=seen.finding.message)
    is_harmless = seen.finding is not None and seen.code == finding.code  # the run found it worth only a note
    return finding if is_harmless else replace(finding, severity=Severity.WARNING)


def _confirmed(finding: Finding, observation: Observation) -> Finding:
    return replace(finding, verdict=Verdict.CONFIRMED, evidence=observation.evidence, ranks=observation.ranks)


def _with_freeze(observation: Observation, survey: Survey) -> Finding:
    """Where a freeze ran before the trace began, the source still shows it."""
    finding = observation.finding
    assert finding
    if observation.code != "GL301" or observation.spans or not survey.freezes:
        return finding
    symptom = Related(finding.span, "nothing is left to train here")
    return replace(finding, span=survey.freezes[-1], label=rule("GL301").label, related=(symptom,))


def _unseen(trace: Trace, findings: list[Finding]) -> list[Finding]:
    """Notes, since to a program or to CI an empty report is a clean one."""
    has_verdict = trace.has_verdict or any(
        each.verdict is Verdict.CONFIRMED and each.fails for each in findings
    )
    message = "gap" if has_verdict else "unjudged"
    notes = [rule("GL005").finding(message, trace.start, gap=gap) for gap in trace.gaps]
    if not (notes or has_verdict):
        notes.append(rule("GL005").finding("no-backward", trace.start))
    return [replace(note, verdict=Verdict.INCONCLUSIVE) for note in notes]
