"""How a context manager changes what holds around a block."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain.values import Ambient, Cut, Manager


def resumed(before: Ambient, now: Ambient) -> Ambient:
    """After code that may or may not restore grad mode, it is off only if it is so either way."""
    return before if now.off or not before.off else replace(before, off=None)


def applied(ambient: Ambient, manager: Manager) -> Ambient:
    if manager.keeps_inference and ambient.off and ambient.off.is_inference:
        return ambient
    return replace(
        ambient,
        off=ambient.off if manager.grad is None else manager.grad if isinstance(manager.grad, Cut) else None,
        read_only=manager.read_only if manager.gathered else ambient.read_only,
        gathered=ambient.gathered + manager.gathered,
        partitions=manager.partitions or ambient.partitions,
    )
