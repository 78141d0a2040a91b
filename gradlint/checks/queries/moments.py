"""Whether two things that happened belong to one run."""

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.history import Stretch
from gradlint.analysis.domain.values import Const, Either, Mark, Node, Obj, Ref, options
from gradlint.analysis.python import conditions

Moment = Mark | Node


def may(one: Moment, *others: Moment) -> bool:
    """Whether one run can have both."""
    return not any(paths.contradicts(one.path, other.path) for other in others)


def must(one: Moment, *others: Moment) -> bool:
    """Whether a run that has the others has this one too."""
    return one.path <= paths.ANYWHERE.union(*(other.path for other in others))


def is_on_a_guess(one: Moment) -> bool:
    """Whether the way to it takes an object for one of several classes. Its caller may know better."""
    return any(
        truth and isinstance(claim.subject, Either) and isinstance(claim.constant, Obj) and claim.constant.cls
        for claim, truth in one.path
        if isinstance(claim, paths.Equals)
    )


def is_after_a_test_for_a_graph(one: Moment) -> bool:
    """Whether the way to it has found that some tensor requires grad."""
    return any(truth and conditions.asks_for_a_graph(claim) for claim, truth in one.path)


def holds_throughout(claim: object, loop: Stretch) -> bool:
    """Whether a test has the same outcome in every round, since all that it is about is older."""
    subjects = (each for subject in paths.subjects(claim) for each in options(subject))  # type: ignore[arg-type]
    return all(
        structure.lineage(each)[0].born < loop.start and each.label not in (paths.REMAINDER, paths.PARITY)
        if isinstance(each, Obj)
        else isinstance(each, (Const, Ref, str, bool))
        for each in subjects
    )
