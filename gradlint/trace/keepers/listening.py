"""Hooks on every module's call that the cheap tier puts in for a short while."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident

from torch.compiler import is_compiling
from torch.nn import Module

from gradlint.trace.hooks import internals
from gradlint.trace.hooks.patches import Patches, add_hook, add_module_post_hook
from gradlint.trace.run import Run


class Listening:
    def __init__(
        self,
        run: Run,
        before: Callable[[Module], None],
        after: Callable[[Module, object], None] | None = None,
    ) -> None:
        self.run, self._before, self._after = run, before, after
        self.patches, self._is_on = Patches(), False
        run.cheap.callback(self.stop)
        run.before_compiled_code.append(self.stop)

    def start(self) -> None:
        """Not beside compiled code, which a new hook would have compiled again."""
        if not (self._is_on or self.run.is_compiled):
            self._is_on = True
            add_hook(self.patches, internals.BEFORE_MODULES, self._before_forward)
            if self._after:
                add_module_post_hook(self.patches, self._after_forward)

    def stop(self) -> None:
        self._is_on = False
        self.patches.close()

    def _before_forward(self, module: Module, args: object) -> None:
        if not is_compiling() and get_ident() == self.run.thread:
            self.run.safely(self._called, module)

    def _called(self, module: Module) -> None:
        if not internals.is_in_autograd():  # or else a checkpoint is being computed again
            self._before(module)

    def _after_forward(self, module: Module, args: object, result: object) -> None:
        if self._after and not is_compiling() and get_ident() == self.run.thread:
            self.run.safely(self._after, module, result)
