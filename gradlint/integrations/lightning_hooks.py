"""The callback for Lightning, which comes as two packages with the same interface."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, ClassVar

from gradlint.api import TrainingStopped
from gradlint.integrations.job import FINDINGS, FINDINGS_FILE, Job, JobCallback, StopOn, as_markdown
from gradlint.trace.hooks.patches import patch


class LightningJob(Job):
    def __init__(self, stop_on: StopOn, trainer: Any, kinds: ModuleType) -> None:
        super().__init__(stop_on, trainer.world_size, trainer.is_global_zero)
        self._trainer, self._kinds = trainer, kinds

    @property
    def step(self) -> int:
        return int(self._trainer.global_step)

    def log_counts(self, counts: dict[str, int]) -> None:
        for logger in self._trainer.loggers:
            logger.log_metrics(dict(counts), self.step)

    def log_text(self, text: str) -> None:
        for logger in self._trainer.loggers:
            if isinstance(logger, self._kinds.TensorBoardLogger):
                logger.experiment.add_text(FINDINGS, as_markdown(text), self.step)
                logger.experiment.flush()
            elif isinstance(logger, self._kinds.WandbLogger):
                logger.log_metrics({FINDINGS: text}, self.step)
            elif isinstance(logger, self._kinds.MLFlowLogger):
                logger.experiment.log_text(logger.run_id, text, FINDINGS_FILE)

    def log_failure(self) -> None:
        """Lightning does so too, but not in a spawned process, nor in time if another rank exits first."""
        for logger in self._trainer.loggers:
            logger.finalize("failed")


class LightningHooks(JobCallback):
    loggers: ClassVar[ModuleType]  # of the package
    _job: LightningJob | None = None
    _stepped_at = 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """This comes before the optimizers and the wrappers are made, so their lines are known."""
        if stage == "fit":
            self._job = LightningJob(self.stop_on, trainer, self.loggers)
            self._job.start()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if (job := self._job) and job.tracer:
            if job.tracer.trace.backward_passes:  # a search for the learning rate, which diverges on purpose
                job.start()
            # No hook hears of a crash in a spawned process, or of a checkpoint that holds only weights.
            patch(job.cleanup, trainer.fit_loop, "run", partial(self._fit, trainer.fit_loop.run))
            patch(job.cleanup, trainer, "save_checkpoint", partial(self._save, trainer.save_checkpoint))

    def _fit(self, run: Callable[[], None]) -> None:
        try:
            run()
        except BaseException as error:
            if self._job:
                self._job.crash(error)
            raise

    def _save(self, save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if self._job:
            self._job.check()
        save(*args, **kwargs)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._stepped_at = trainer.global_step

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        """Under manual optimisation each batch counts, since the step may be what is missing."""
        if self._job and (trainer.global_step != self._stepped_at or not pl_module.automatic_optimization):
            self._stepped_at = trainer.global_step
            self._job.after_step()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._job:
            self._job.finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        job, self._job = self._job, None
        if job:
            job.crash(exception)
        # Checkpoints hear of it next, and some would save the spoilt weights. Each is made to miss this one.
        for each in trainer.checkpoint_callbacks if isinstance(exception, TrainingStopped) else ():
            each.on_exception = partial(_miss_exception, each)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        job, self._job = self._job, None
        if job:
            job.close()


def _miss_exception(checkpoint: Any, *_: Any) -> None:
    del checkpoint.on_exception
