"""Helpers for the replay's tests."""

from gradlint.core.finding import Span
from gradlint.trace.replay import run


def replay(text, namespace):
    return run.replay(compile(text, "cell", "exec"), namespace, (), (), 3, lambda _: None, Span("cell"))


def codes(outcome):
    return {each.code for each in outcome.trace.observations if each.finding and each.finding.fails}


def files(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
