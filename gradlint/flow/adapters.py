"""Injecting adapters: what that freezes, and which submodules the targets select."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gradlint.core import facts
from gradlint.core.events import Injection, Target
from gradlint.flow import containers, models
from gradlint.flow.machine import Machine
from gradlint.flow.values import NONE, Const, Obj, Value, options
from gradlint.syntax import tree

MOST_MODULES = 2000


def inject(m: Machine, model: Value, config: Value | None, site: tree.Node) -> Value:
    """The model is rewired in place, so it goes on standing for its wrapper."""
    for module in options(model):
        if isinstance(module, Obj):
            module.is_module = True
            m.mark(module, models.Trainable(site, m.path, value=False, whole=False))
            m.mark(module, models.Wrapped(site, m.path, by_adapter=True))
            configs = [each for each in options(config or NONE) if isinstance(each, Obj)]
            m.emit(Injection(site, tuple(t for each in configs for t in _targets(m, module, each, site))))
    return model


def _targets(m: Machine, model: Obj, config: Obj, site: tree.Node) -> Iterator[Target]:
    fact = facts.for_call(config.type)
    if not fact or fact.effect != "adapter-config":
        return
    roles = ("targets", "excluded", "saved")
    patterns, exclusions, saved = (
        _patterns(m, config.attrs.get(fact.roles[role][0], NONE)) for role in roles
    )
    if None in exclusions:
        return

    def selecting(path: str, module: Obj) -> Const | None:
        if any(each and _matches(*each, path, module) for each in exclusions):
            return None
        return next((each[0] for each in patterns if each and _matches(*each, path, module)), None)

    pending: list[tuple[str, tuple[Obj, ...]]] = [("", (model,))]
    for prefix, lineage in pending:
        parent = lineage[-1]
        for name, child in models.children(parent):
            path = prefix + name
            if any(each and _matches(*each, path, child) for each in saved):
                continue  # trained whole, and never adapted
            if pattern := selecting(path, child):
                bypassed = parent.site if name in _bypassed(parent) else None
                yield Target(pattern.site or site, str(pattern.value), path, bypassed)
            elif child not in lineage and len(pending) < MOST_MODULES:
                pending.append((f"{path}.", (*lineage, child)))


def _bypassed(parent: Obj) -> list[str]:
    fact = facts.for_call(parent.type)
    has_own_forward = parent.cls and any("forward" in c.cells for c in (parent.cls, *parent.cls.ancestors))
    return fact.bypasses if fact and not has_own_forward else []


def _patterns(m: Machine, value: Value) -> list[tuple[Const, bool] | None]:
    """Each name, and whether it is a regular expression; None for one that is not known."""
    found: list[tuple[Const, bool] | None] = []
    for option in options(value):
        if isinstance(option, Const):
            found += [(option, True)] if option.value else []
        else:
            names = (each for item in containers.iterate(m, option).values for each in options(item))
            found += [(name, False) if isinstance(name, Const) else None for name in names]
    return found


def _matches(pattern: Const, is_regex: bool, path: str, module: Obj) -> bool:
    if not is_regex:
        return f".{path}".endswith(f".{pattern.value}")
    if str(pattern.value).lower() == "all-linear":
        return module.type.endswith(".Linear")
    try:
        return re.fullmatch(str(pattern.value), path) is not None
    except re.error:
        return False
