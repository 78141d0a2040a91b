"""The state of a `GradScaler`. Its tensors go to the meter, since a look would wait for their device."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def scale_on(scaler: Any, optimizer: object) -> Tensor | None:
    """What the optimizer's gradients are still multiplied by."""
    state = _state(scaler, optimizer)
    is_scaled = state is None or state["stage"].name == "READY"
    return scale_of(scaler) if is_scaled else None


def scale_of(scaler: Any) -> Tensor | None:
    """None if it is disabled, or has scaled no loss yet."""
    return getattr(scaler, "_scale", None)


def overflows(scaler: Any, optimizer: object) -> list[Tensor]:
    """After `step`, one for each device. Any that is not zero made it skip."""
    state = _state(scaler, optimizer)
    return list(state["found_inf_per_device"].values()) if state else []


def forget_step(scaler: Any) -> None:
    """Make it ready for another, as `update` does."""
    getattr(scaler, "_per_optimizer_states", {}).clear()


def _state(scaler: Any, optimizer: object) -> Any:
    return getattr(scaler, "_per_optimizer_states", {}).get(id(optimizer))
