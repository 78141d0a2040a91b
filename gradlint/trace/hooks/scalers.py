"""The state of a `GradScaler`. Its tensors go to the meter, since a look would wait for their device."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradlint.trace.hooks import internals


def scale_on(scaler: Any, optimizer: object) -> Tensor | None:
    """What the optimizer's gradients are still multiplied by."""
    state = _state(scaler, optimizer)
    is_scaled = state is None or state["stage"].name == "READY"
    return internals.loss_scale(scaler) if is_scaled else None


def overflows(scaler: Any, optimizer: object) -> list[Tensor]:
    """After `step`, one for each device. Any that is not zero made it skip."""
    state = _state(scaler, optimizer)
    return list(state["found_inf_per_device"].values()) if state else []


def forget_step(scaler: Any) -> None:
    """Make it ready for another, as `update` does."""
    internals.scaler_states(scaler).clear()


def _state(scaler: Any, optimizer: object) -> Any:
    return internals.scaler_states(scaler).get(id(optimizer))
