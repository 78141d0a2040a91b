"""Adapters that are added to a model."""

from __future__ import annotations

from gradlint.analysis.domain.marks import By, Injected, Trainable
from gradlint.analysis.domain.values import Obj
from gradlint.checks.queries.training import Training


def trained(t: Training) -> list[tuple[Injected, Obj]]:
    return [(mark, model) for mark, model in t.history.targets(Injected) if t.trained_after(mark, model)]


def thaws(t: Training, model: Obj) -> list[Trainable]:
    """Where the user may unfreeze a part of the model."""
    return [each for each in t.near(Trainable, model) if each.by is By.USER and each.value is not False]
