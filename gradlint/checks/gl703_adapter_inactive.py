"""GL703: an adapter is added and never made active."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gradlint.analysis.domain.code import nodes_with
from gradlint.analysis.domain.marks import AdapterAdded, AdapterChosen, By, Trainable
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.checks.faults import SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check, in_a_framework
from gradlint.syntax import tree


@check("GL703", in_a_framework(Does.ADAPT), unless=ANYTHING)
def adapter_inactive(t: Training) -> Iterator[Fault]:
    for added, model in t.history.targets(AdapterAdded):
        backward = t.trained_after(added, model)
        end = loop.end if backward and (loop := t.history.loop_of(backward.time)) else float("inf")
        changes = (
            *t.near(AdapterChosen, model),
            *(each for each in t.near(t.exposure, model) if each.time < end),
        )
        if (
            backward
            and "active_adapters" not in model.attrs
            and all(each.time < added.time for each in changes)
        ):
            # Beside an adapter that trains, it may be a reference.
            has_another = any(
                each.by in (By.INJECTION, By.ADAPTER_LOAD) and not each.whole
                for each in t.on(Trainable, model)
            )
            is_forgotten = t.is_whole_program and _is_named_once(t, str(added.name))
            yield fault(
                "inactive",
                added.site,
                UNSETTLED if has_another and not is_forgotten else SOMETIMES,
                (backward.site, backward.says),
            )


def _is_named_once(t: Training, adapter: str) -> bool:
    """An adapter is chosen by a string, which may also be a filter over parameters' names."""
    pattern = re.escape(adapter)
    every = (
        node
        for file in t.files()
        for word in t.code.matching(file, pattern)
        for node in nodes_with(t.code, file, word)
    )
    return len({node for node in every if isinstance(node, tree.Literal) and adapter in str(node.value)}) == 1
