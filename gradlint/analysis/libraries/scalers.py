"""A GradScaler: which losses it scales, and when it unscales and updates. Its `step` is in optimizers.py."""

from __future__ import annotations

from gradlint.analysis.domain.marks import LossScaled, ScaleUpdated, Unscaled
from gradlint.analysis.domain.values import NONE, Node, Obj, Value
from gradlint.analysis.libraries import kinds, tensors
from gradlint.analysis.libraries.effects import LibraryCall, constructor, effect
from gradlint.analysis.python.machine import Machine

DISABLED = object()  # a key among a scaler's attributes


def is_one(value: Obj) -> bool:
    return kinds.is_scaler(value) or "scale" in value.parts


@constructor("scaler")
def _scaler(m: Machine, call: LibraryCall) -> None:
    if call.flag("enabled", default=True) is False:
        call.receiver.attrs[DISABLED] = NONE


@effect("scale-loss")
def _scale_loss(m: Machine, call: LibraryCall) -> Value:
    loss = call.value("value")
    if DISABLED not in call.receiver.attrs:
        m.record(LossScaled(call.site, m.path, tensors.node_of(m, loss, call.site), call.receiver))
    return loss


def before_scaling(m: Machine, loss: Node) -> Node:
    """What is back-propagated straight from an unknown `scale` has, by its use, come from a scaler."""
    if loss.effect != "unknown" or loss.name != "scale" or len(loss.inputs) != 1:
        return loss
    if loss.site and loss.source and loss.source.parent:
        m.record(LossScaled(loss.site, loss.path, loss.inputs[0], loss.source.parent))
    return loss.inputs[0]


@effect("unscale")
def _unscale(m: Machine, call: LibraryCall) -> Value:
    m.record(Unscaled(call.site, m.path))
    return NONE


@effect("update-scale")
def _update_scale(m: Machine, call: LibraryCall) -> Value:
    m.record(ScaleUpdated(call.site, m.path))
    return NONE
