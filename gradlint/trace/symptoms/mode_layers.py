"""Which layers work otherwise in eval mode, and whose line sets a mode."""

from __future__ import annotations

import sys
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
    names = getattr(getattr(type(layer).forward, "__code__", None), "co_names", ())
    return "training" in names and not RANDOM.isdisjoint(names) and not is_library_class(type(layer))


def setter(frames: Frames) -> FrameType | None:
    """The user's call of `train` or `eval`. A library's model may override these, as transformers' do."""
    for frame in outwards(sys._getframe(1)):
        if frames.is_user(frame):
            return frame
        if package_of(frame) not in PLUMBING and frame.f_code.co_name not in SETS_MODE:
            break
    return None
