"""The tracer: it hooks into torch, hands what happens to the watchers, and changes nothing.

The cheap tier sees steps, backward passes and changes to parameters for the whole run. The deep tier, a
function mode and a module hook, carries provenance through the first steps, and returns for a few more now
and then, or when the cheap tier sees a change.

What torch calls here only passes the call on. All other work goes through `Run.safely`, or through
`Run.contained` if it must go on after a fault, as stopping and cleaning up must.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from gradlint.core.finding import Finding, Span
from gradlint.core.observation import Trace
from gradlint.trace import symptoms
from gradlint.trace.hooks import internals
from gradlint.trace.hooks.compilers import CompiledCodeDetector, never_compile_our_frames, run_eagerly
from gradlint.trace.hooks.modes import finish_dispatch
from gradlint.trace.hooks.patches import hide_module_hooks, wrap
from gradlint.trace.keepers.bookkeeper import Bookkeeper
from gradlint.trace.keepers.losses import LossWatcher, terms_of
from gradlint.trace.lines.frames import CellFinder
from gradlint.trace.lines.stacks import drop_our_frames, show_warning
from gradlint.trace.phases.backward import BackwardPhase
from gradlint.trace.phases.forward import ForwardPhase
from gradlint.trace.phases.halts import Halts
from gradlint.trace.phases.step import StepPhase
from gradlint.trace.records.log import diagnosis
from gradlint.trace.run import EVENTS, Run, listeners_for, listeners_for_call
from gradlint.trace.tiers.switcher import TierSwitcher

_running: set[Tracer] = set()


class Tracer:
    def __init__(
        self,
        suspected: Sequence[Finding] = (),
        stop_after: int | None = None,
        most_idle_passes: int | None = None,
        find_cell: CellFinder | None = None,
        start: Span | None = None,
        earlier: Tracer | None = None,
        on_progress: Callable[[Trace], None] | None = None,
    ) -> None:
        """With `stop_after` the run is a diagnosis, in which compiled code runs eagerly.

        `earlier` traced the code just before, and knows which lines made the models and optimizers.
        `on_progress` is given, now and then, the trace as it would be if the run were stopped there.
        """
        self.run = run = Run(suspected, find_cell, start)
        self.frames, self.trace = run.frames, run.trace
        run.last_step = stop_after
        self._tiers = tiers = TierSwitcher(run)
        self._compiled = CompiledCodeDetector(run.cheap, run.contained, tiers)
        halts = Halts(run, most_idle_passes)
        on_news = on_progress and partial(self._tell_progress, on_progress)
        self._forward, self._step = ForwardPhase(run, tiers), StepPhase(run, tiers, halts, on_news)
        self._backward = BackwardPhase(run, tiers.schedule, self._step, halts)
        if earlier:
            run.contained(run.ledger.inherit, earlier.run.ledger)

    def __enter__(self) -> Tracer:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.stop(error)
        self.run.contained(drop_our_frames, error)

    def start(self) -> None:
        run = self.run
        run.thread, self._was_recording = threading.get_ident(), torch.is_grad_enabled()
        try:
            run.is_observing = not self.trace.gaps
            _running.add(self)
            run.contained(self._hook_steps)
            run.safely(self._hook_the_rest)
        except BaseException:
            self.remove()
            raise

    def stop(self, error: BaseException | None = None) -> None:
        """Take everything out of torch, and conclude. `error` is what the program raised, if anything."""
        run = self.run
        try:
            if error is not None and not isinstance(error, Exception):
                run.contained(finish_dispatch, error)
            self.remove()
        finally:
            self.remove()  # in case an interrupt or a fault cut the first short
        if isinstance(error, KeyboardInterrupt):  # one inside `no_grad`'s own code leaves it on
            internals.set_grad_mode(self._was_recording)
        run.is_cut_short = error is not None and not isinstance(error, SystemExit)
        run.safely(self._conclude, error)
        run.is_observing = False
        run.contained(run.provenance.tags.clear)
        run.contained(run.ledger.let_all_go)

    def so_far(self) -> Trace:
        """The trace as it would be if the run were stopped now, between two steps. Tracing goes on."""
        self.run.contained(self._step.count_compiled)
        return self.run.safely(self._conclude_tentatively) or self.trace

    def remove(self) -> None:
        """Take everything out of torch. It does no harm to do so twice."""
        self.run.contained(self._tiers.leave_deep)
        self.run.contained(self.run.cheap.close)
        _running.discard(self)

    def _hook_steps(self) -> None:
        """All that it takes to stop a program in time."""
        run = self.run
        self._step.hook()
        self._backward.hook()
        never_compile_our_frames()
        if run.last_step:
            run.after_import(internals.DYNAMO_PACKAGE, partial(run_eagerly, run.cheap))

    def _hook_the_rest(self) -> None:
        run, tiers = self.run, self._tiers
        self._step.hook_clearing()
        self._forward.hook()
        run.look_now = tiers.look_now
        wrap(run.cheap, *internals.SHOWS_WARNING, show_warning)
        wrap(run.cheap, weakref, "getweakrefs", self._references_of_others)
        hide_module_hooks(run.cheap)
        self._compiled.watch_export()
        run.after_import(internals.DYNAMO_PACKAGE, self._compiled.watch_dynamo)
        watchers = [watcher(run) for watcher in (Bookkeeper, LossWatcher, *symptoms.WATCHERS)]
        run.listeners = {event: listeners_for(event, watchers) for event in EVENTS}
        tiers.mode.on_call = cache(partial(listeners_for_call, watchers))
        tiers.mode.on_write = run.listeners["on_write"]
        run.tell("start")
        tiers.quiet.start()
        tiers.enter_deep()

    def _references_of_others(self, find: Callable[[Any], list[Any]], target: Any) -> list[Any]:
        """`swap_tensors` asks, and refuses a tensor that has any. So ours are dropped first."""
        self.run.contained(self.run.provenance.tags.discard, target)
        self.run.contained(self.run.ledger.let_go, target)
        return find(target)

    def _tell_progress(self, listener: Callable[[Trace], None]) -> None:
        listener(self._conclude_tentatively())

    def _conclude_tentatively(self) -> Trace:
        self.run.meter.flush()  # or what the readings show would be forgotten
        with self.run.tentatively():
            self._conclude(None)
            return replace(self.trace)

    def _conclude(self, error: BaseException | None) -> None:
        run, trace = self.run, self.trace
        if error is not None and (entry := self.frames.innermost(error)):
            run.tell("on_error", error, self.frames.span(entry.tb_frame, entry.tb_lasti, entry.tb_lineno))
        run.tell("conclude")
        has_trained, trace.has_finished = trace.backward_passes > 0, not run.is_cut_short
        trace.parameters = [entry.state(has_trained, run.steps > 0) for entry in run.models.listed]
        trace.terms = terms_of(run)
        trace.ran = [span for span, _ in run.timeline.ran.values()]
        if run.is_compiled:
            run.log.gap(
                f"the tracer sees inside `torch.compile` only under {diagnosis(0)}, which runs it eagerly"
            )


def _go_inert() -> None:
    """A forked DataLoader worker inherits the hooks, and has no one to report to."""
    for tracer in _running:
        tracer.run.is_observing = tracer.run.is_deep = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_go_inert)
