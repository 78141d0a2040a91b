"""Adapters on a submodule that its parent never calls."""

from __future__ import annotations

from collections.abc import Iterator

from torch.nn import Module

from gradlint.core import facts
from gradlint.core.finding import Severity, Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted, listed
from gradlint.trace.log import Log
from gradlint.trace.models import Models, Named, named_parameters


def examine(log: Log, models: Models, at: Span) -> bool:
    """Report the adapters that cannot learn, and say whether nothing else was trainable."""
    roots = models.roots(only_recent=True)
    dead: dict[str, Named] = {}
    wrapped: Named = []
    for root in roots:
        for path, child in _bypassed(root, models):
            read = {id(getattr(child, name, None)) for name in facts.words("weight")}
            parameters = list(child.named_parameters(path))
            unused = [(n, p) for n, p in parameters if p.requires_grad and id(p) not in read | models.reached]
            if unused:
                dead[path] = unused
                wrapped += parameters
    if not dead:
        log.note("GL701", Weight.UNCLEAR, "a backward pass ran, and no such adapter was seen in its model")
        return False
    names = [name for unused in dead.values() for name, _ in unused]
    trainable = sum(parameter.requires_grad for _, parameter in named_parameters(roots))
    path, injected_at = next(iter(dead)), models.adapted_at(wrapped)
    log.fault(
        "GL701",
        "traced",
        injected_at or at,
        f"no backward reached {len(names)} of {counted(trainable, 'trainable parameter')}: {listed(names)}",
        Severity.ERROR if len(names) == trainable else Severity.WARNING,
        [(at, "back-propagated here")],
        about=(injected_at,) if injected_at else (),
        path=path,
        attention=path.rpartition(".")[0].rpartition(".")[2],
    )
    return len(names) == trainable


def _bypassed(root: Module, models: Models) -> Iterator[tuple[str, Module]]:
    for path, parent in root.named_modules():
        # The class whose `forward` runs decides, so that a subclass with its own is left alone.
        owner = next(each for each in type(parent).__mro__ if "forward" in vars(each))
        fact = facts.for_call(f"{owner.__module__}.{owner.__name__}")
        for name in fact.bypasses if fact and models.was_called(parent) else ():
            if not models.was_called(child := parent.get_submodule(name)):
                yield f"{path}.{name}".lstrip("."), child
