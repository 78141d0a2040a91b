"""The callback for transformers' Trainer, and so for the trainers of trl and sentence-transformers.

Trainer tells a callback neither who it is nor that it has crashed. So importing this wraps `Trainer.train`,
which changes nothing for a trainer without the callback.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainerControl
from transformers.integrations import MLflowCallback, TensorBoardCallback, WandbCallback

from gradlint.integrations.job import FINDINGS, FINDINGS_FILE, Job, JobCallback, StopOn, as_markdown

__all__ = ["GradlintCallback"]


class TrainerJob(Job):
    def __init__(self, stop_on: StopOn, trainer: Trainer) -> None:
        super().__init__(stop_on, trainer.args.world_size, trainer.is_world_process_zero())
        self._trainer = trainer

    @property
    def step(self) -> int:
        return int(self._trainer.state.global_step)

    def log_counts(self, counts: dict[str, int]) -> None:
        printers = self._callbacks(PrinterCallback, ProgressCallback)
        self._hand_to([each for each in self._callbacks(object) if each not in printers], counts)

    def log_text(self, text: str) -> None:
        self._hand_to(self._callbacks(TensorBoardCallback), {FINDINGS: as_markdown(text)})
        self._hand_to(self._callbacks(WandbCallback), {FINDINGS: text})
        if self._callbacks(MLflowCallback):
            import_module("mlflow").log_text(text, FINDINGS_FILE)

    def log_failure(self) -> None:
        """At exit, MLflow would call the run that Trainer has opened finished."""
        if any(each._auto_end_run for each in self._callbacks(MLflowCallback)):
            import_module("mlflow").end_run("FAILED")

    def _callbacks(self, *kinds: type) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, kinds)]

    def _hand_to(self, callbacks: list[TrainerCallback], logs: dict[str, Any]) -> None:
        """`Trainer.log` would cancel this step's own log, and use up the metrics that trl has gathered."""
        trainer, handler = self._trainer, copy.copy(self._trainer.callback_handler)
        handler.callbacks = callbacks
        handler.on_log(trainer.args, trainer.state, TrainerControl(), {**logs, "epoch": trainer.state.epoch})


class GradlintCallback(JobCallback, TrainerCallback):  # type: ignore[misc]
    """Traces each `train()`, logs what it finds, and raises `gradlint.TrainingStopped` at an error."""

    _job: TrainerJob | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if not self._job:
            raise RuntimeError(
                "GradlintCallback needs a trainer whose `train` calls that of `transformers.Trainer`. "
                "Trace this one with `gradlint run`"
            )

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        if self._job:
            self._job.after_step()
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        """An evaluation may lead to a checkpoint too, as the best so far."""
        if self._job and (control.should_save or control.should_evaluate):
            self._job.check()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        """It ends at the closing log, since by `on_train_end` the loggers have shut."""
        if self._job and "train_runtime" in logs:
            self._job.finish()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """A search for hyperparameters ends a trial so, with no closing log."""
        if self._job:
            self._job.close()

    @contextmanager
    def _tracing(self, trainer: Trainer) -> Iterator[None]:
        self._job = job = TrainerJob(self.stop_on, trainer)
        try:
            job.start()
            yield
        except BaseException as error:
            job.crash(error)
            raise
        finally:
            self._job = None
            job.close()


def _traced(train: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(train)
    def traced_train(self: Trainer, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, GradlintCallback):
                    stack.enter_context(callback._tracing(self))
            return train(self, *args, **kwargs)

    return traced_train


Trainer.train = _traced(Trainer.train)
