"""Stand-ins for trackers. A cell reads its settings back from W&B, so its stand-in has to keep them."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping
from typing import Any

from gradlint.trace.hooks.patches import patch
from gradlint.trace.replay import known
from gradlint.trace.replay.halt import ReplayStopper
from gradlint.trace.replay.proxies import Sink


class WandbConfig(dict[str, Any]):
    """A stand-in for `wandb.config`, which is read and written by key or by attribute."""

    __setattr__ = dict.__setitem__

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def update(self, settings: Any = (), allow_val_change: object = None) -> None:  # type: ignore[override]
        super().update(settings if isinstance(settings, Mapping) else known.variables(settings))

    def as_dict(self) -> dict[str, Any]:
        return dict(self)


def stand_in(halt: ReplayStopper, original: Any) -> Any:
    name, held = known.qualified(type(original)), known.variables(original)
    if name == "wandb.sdk.wandb_config.Config":
        return WandbConfig(copy.deepcopy(held["_items"]))
    if name == "wandb.sdk.wandb_run.Run":
        return Sink(halt, original, {"config": stand_in(halt, held["_config"]), "resumed": False, "step": 0})
    return Sink(halt, original)


def swallow(halt: ReplayStopper, function: Any, /, *args: Any, **kwargs: Any) -> Sink | None:
    """The result answers with what the call was given, as `writer.log_dir` does."""
    if function.__name__ == "__exit__":
        return None  # anything true would swallow the error too
    if (function.__module__, function.__name__) != ("wandb.sdk.wandb_init", "init"):
        return Sink(halt, settings=kwargs)
    config = WandbConfig()
    config.update(kwargs.get("config"))
    run = Sink(halt, settings={**kwargs, "config": config, "resumed": False, "step": 0})
    patch(halt.patches, sys.modules["wandb"], "run", run)
    patch(halt.patches, sys.modules["wandb"], "config", config)
    return run


def replace_current_run(halt: ReplayStopper) -> None:
    """W&B keeps the run in its own globals."""
    wandb = sys.modules.get("wandb")
    for name in ("run", "config", "summary"):
        if (original := known.variables(wandb).get(name)) is not None:
            patch(halt.patches, wandb, name, stand_in(halt, original))
