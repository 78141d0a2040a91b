"""The callback for `pytorch_lightning`."""

from pytorch_lightning import Callback, loggers

from gradlint.integrations.lightning_hooks import LightningHooks

__all__ = ["GradlintCallback"]


class GradlintCallback(LightningHooks, Callback):  # type: ignore[misc]
    """Traces each `fit()`, logs what it finds, and raises `gradlint.TrainingStopped` at an error."""

    loggers = loggers
