"""Whether two things that happened belong to one run."""

from copy import copy

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.values import Mark, Node

Moment = Mark | Node


def may(one: Moment, *others: Moment) -> bool:
    """Whether one run can have both."""
    return not any(paths.contradicts(one.path, other.path) for other in others)


def must(one: Moment, *others: Moment) -> bool:
    """Whether a run that has the others has this one too."""
    return one.path <= paths.ANYWHERE.union(*(other.path for other in others))


def on_the_way_of(earlier: Mark, now: Mark) -> Mark:
    """The same moment, in a run that has had the earlier one."""
    narrowed = copy(now)
    object.__setattr__(narrowed, "path", now.path | earlier.path)
    return narrowed
