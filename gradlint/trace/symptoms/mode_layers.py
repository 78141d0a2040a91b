"""Which layers work otherwise in eval mode, and whose line sets a mode."""

from __future__ import annotations

import inspect
import sys
from functools import lru_cache
from types import FrameType

from torch import nn

from gradlint.core import facts
from gradlint.trace.hooks import internals
from gradlint.trace.lines.frames import PLUMBING, Frames, is_library_class, outwards, package_of

DROPS = facts.words("drops-if-told")
RANDOM = DROPS | {"rand", "rand_like", "randn", "randn_like", "normal_", "bernoulli", "bernoulli_", "rsample"}
SETS_MODE = facts.words("set-mode")


def minds_its_mode(layer: nn.Module) -> bool:
    if isinstance(layer, internals.Dropout):
        return layer.p > 0
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return layer.dropout > 0 and getattr(layer, "num_layers", 2) > 1
    if isinstance(layer, internals.BatchNorm):
        return layer.track_running_stats
    kind: type = type(layer)
    return _draws_if_training(kind)


@lru_cache(maxsize=256)
def _draws_if_training(kind: type) -> bool:
    forward = inspect.getattr_static(kind, "forward")  # that of a TorchScript class raises when it is read
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    return "training" in names and not RANDOM.isdisjoint(names) and not is_library_class(kind)


def setter(frames: Frames) -> FrameType | None:
    """The user's call of `train` or `eval`. A library's model may override these, as transformers' do."""
    for frame in outwards(sys._getframe(1)):
        if frames.is_user(frame):
            return frame
        if package_of(frame) not in PLUMBING and frame.f_code.co_name not in SETS_MODE:
            break
    return None
