"""Forward passes: the calls of modules, and the switches of gradients and of train mode around them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch.autograd import grad_mode
from torch.compiler import is_compiling
from torch.nn import Module

from gradlint.core.events import CutKind
from gradlint.trace.hooks import internals
from gradlint.trace.hooks.patches import wrap
from gradlint.trace.run import Run
from gradlint.trace.tiers.schedule import DEEP_PASSES
from gradlint.trace.tiers.switcher import TierSwitcher


class ForwardPhase:
    def __init__(self, run: Run, tiers: TierSwitcher) -> None:
        self.run, self._tiers = run, tiers
        self._mode, self._replicas, self._quiet = tiers.mode, tiers.replicas, tiers.quiet
        self._is_setting_mode = False
        self._counted_at = 0  # the number of idle passes at which the tier was last chosen

    def hook(self) -> None:
        run = self.run
        wrap(run.cheap, Module, "train", self._setting_mode)
        run.before(grad_mode.set_grad_enabled, "__init__", self._switching)
        run.before(grad_mode.inference_mode, "__enter__", self._entering_inference)
        self._tiers.before_forward = self._before_forward

    def _switching(self, context: object, mode: bool) -> None:
        self.run.provenance.grad_mode_changed()
        if not mode and torch.is_grad_enabled() and not (self._mode.is_updating or self._replicas.is_aside()):
            self._note_switch(is_inference=False)

    def _entering_inference(self, context: Any) -> None:
        if context.mode and not (torch.is_inference_mode_enabled() or self._replicas.is_aside()):
            self._note_switch(is_inference=True)

    def _note_switch(self, is_inference: bool) -> None:
        self.run.switches.note(is_inference, self.run.is_deep)
        if (switch := self.run.switches.latest) and switch.kind is CutKind.NO_GRAD:
            self.run.tell("on_grad_off", switch.span)

    def _setting_mode(
        self, train: Callable[..., Module], module: Module, /, *args: Any, **kwargs: Any
    ) -> Module:
        run = self.run
        if self._is_setting_mode:
            return train(module, *args, **kwargs)
        run.safely(run.tell, "before_mode", module, (*args, *kwargs.values(), True)[0] is not False)
        try:
            self._is_setting_mode = True
            return train(module, *args, **kwargs)
        finally:
            self._is_setting_mode = False
            run.safely(run.tell, "after_mode")

    def _before_forward(self, module: Module, args: object) -> None:
        """This runs for every layer, so it does without `Run.contained`."""
        run = self.run
        if is_compiling() or not run.is_deep:
            return
        try:
            if self._quiet.skipped and get_ident() == run.thread:
                run.models.note_call(module, run.timeline.latest or run.trace.start)
            else:
                self._note_call(module, sys._getframe(1))
        except Exception as error:
            run.give_up(error)

    def _note_call(self, module: Module, runs_hooks: FrameType) -> None:
        run, replicas = self.run, self._replicas
        self._mode.is_updating, original = False, replicas.original(module) if run.has_replicas else None
        caller = run.frames.caller_of_module(runs_hooks)
        if not internals.is_in_autograd():  # or else a checkpoint is being computed again
            if original is not None:
                replicas.begin(module)
            if get_ident() == run.thread or (original is not None and not replicas.is_aside()):
                self._mode.put_back()  # a step may have raised
                if not run.frames.is_in_layer(caller):
                    run.timeline.mark(caller)
                if internals.children(module):
                    self._quiet.begin(module)
            elif original is not None:
                return replicas.note_call_aside(original)
            elif module.training and internals.own_parameters(module).keys() and torch.is_grad_enabled():
                run.log.gap("a forward pass ran on another thread")
        at = run.timeline.latest or run.trace.start
        run.models.note_call(module if original is None else original, at, caller)
        if run.idle_passes >= DEEP_PASSES and self._counted_at != run.idle_passes:
            self._counted_at = run.idle_passes
            self._tiers.choose()  # the mode cannot leave during `backward()`, which runs inside it
