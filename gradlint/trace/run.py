"""One traced run, as the watchers see it."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from gradlint.core.finding import Finding, Span
from gradlint.core.observation import Trace
from gradlint.trace.hooks import internals
from gradlint.trace.hooks.patches import Patches, wrap
from gradlint.trace.lines.frames import CellFinder, Frames, outwards
from gradlint.trace.lines.untaken import ways_to_the_loss
from gradlint.trace.provenance.compiled import CompiledGraph
from gradlint.trace.provenance.switches import GradSwitchTracker
from gradlint.trace.provenance.tags import LossRecord, TorchCall
from gradlint.trace.provenance.timeline import Timeline
from gradlint.trace.provenance.tracker import Provenance
from gradlint.trace.records.arrivals import Arrivals
from gradlint.trace.records.ledger import BackwardRecord, LeafEntry, Ledger, OptimizerRecord
from gradlint.trace.records.log import ObservationLog
from gradlint.trace.records.meter import Meter, Readings
from gradlint.trace.records.models import Models, every
from gradlint.trace.startup import AfterImport, own_fault

DEEP_STEPS = 3  # with warm-up, LoRA's A gets its first gradient in the third


class OptimizerStep(NamedTuple):
    """An optimizer's step, with the gradients that it applies."""

    optimizer: Optimizer
    record: OptimizerRecord
    parameters: list[torch.Tensor]  # that it holds
    entries: list[LeafEntry]  # that it trains
    gradients: list[torch.Tensor | None]  # of these; for a managed one, only the peak of what arrived
    shards: list[torch.Tensor | None]  # if any is managed, the gradients that the optimizer was really given
    fed: list[bool]  # whether each is trainable and has a gradient
    # These get each gradient's largest value when it is known, unless the step was skipped.
    on_measured: list[Callable[[Readings], None]]
    scale: torch.Tensor | None  # the gradients are still multiplied by this, as a fused optimizer's are
    overflow: torch.Tensor | None  # and skips the step by itself if this is not zero
    checks_itself: bool  # in the older way it is given the scaler, and looks for an overflow too
    is_late: bool  # it was taken in compiled code, which may have cleared the gradients since


class Run:
    """The state of one traced run, which all the watchers share."""

    def __init__(
        self, suspected: Sequence[Finding], find_cell: CellFinder | None, start: Span | None
    ) -> None:
        self.suspected = suspected
        self.frames = Frames(find_cell)
        self.trace = Trace(start=start or self.frames.here() or Span(""))
        self.log = ObservationLog(self.trace)
        self.ledger, self.meter = Ledger(), Meter()
        self.arrivals = Arrivals()
        self.timeline, self.switches = Timeline(self.frames), GradSwitchTracker(self.frames)
        self.models = Models(self.ledger, self.frames)
        self.provenance = Provenance(self.frames, self.timeline, self.ledger, self.switches)
        self.cheap, self.deep = Patches(), Patches()
        self.listeners: dict[str, list[Callable[..., None]]] = {}  # the watchers' methods, by name
        self.losses: dict[BackwardRecord, LossRecord] = defaultdict(LossRecord)
        self.on_set_trainable: list[Callable[[LeafEntry, bool], None]] = []  # also told what it was before
        self.last_operations: list[Any] = []  # of the loss, while a backward pass is being announced
        self.compiled_graphs: list[CompiledGraph] = []
        self.before_compiled_code: list[Callable[[], None]] = []
        self.look_now: Callable[[], None] = lambda: None  # it calls in the deep tier with no wait for a step
        self.last_pass: BackwardRecord | None = None
        self.is_observing = self.is_deep = self.wants_depth = False
        self.has_visits = True  # the deep tier returns now and then, though nothing has changed
        self.is_due_deep = False  # it would be deep, were it not for compiled code
        self.thread = 0  # that the trace started on
        self.window = 0  # how often the deep tier has begun
        self.steps = 0  # unlike the trace's count, with those that a fused optimizer skipped
        self.idle_passes = 0  # backward passes since the latest step
        self.last_step: int | None = None  # after which the program is to be stopped
        self.changed_at = 0  # the step that was unlike the others, if that is why the deep tier has come back
        self.has_scaler = False  # a loss has been scaled
        self.is_skipping = False  # a scaler, at the latest step that has been read
        self.hopeless_skips = 0  # how many steps it has skipped in a row, once it is clear that it will go on
        self.draws = 0  # from generators other than the default ones, in the deep tier
        self.in_backward = 0  # how many passes are open; reentrant checkpoints nest them
        self.by_deepspeed = False  # which clears `.grad` and steps by itself
        self.follows_weights = False  # through every call, since a partitioned one may be about
        self.is_cut_short = False  # by gradlint, an interrupt or an error
        self.is_going_on = False  # a conclusion is only for the time being
        self.is_compiled = self.has_compiled_steps = self.has_replicas = False

    def tell(self, event: str, *args: Any) -> None:
        for listener in self.listeners.get(event, ()):
            listener(*args)

    def find_optimizers(self) -> None:
        """Add the older ones that have not stepped in this run."""
        for optimizer in every(Optimizer):
            self.ledger.take_stock(optimizer, self.ledger.optimizer_record(optimizer))

    @property
    def backward_at(self) -> Span:
        return self.last_pass.span if self.last_pass else self.trace.start

    @property
    def when(self) -> str:
        """How evidence opens for what the deep tier first sees now."""
        if self.changed_at:
            return f"from step {self.changed_at}, "
        return f"by step {self.steps + 1}, " if self.window > 1 else ""

    def here(self) -> Span:
        return self.frames.here() or self.trace.start

    def call_deep_tier(self, step: int) -> None:
        """Something has been different since that step."""
        self.wants_depth, self.changed_at = True, self.changed_at or step

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """For a conclusion that leaves no mark, since later steps may overturn it."""
        blamed = [(loss, dict(loss.blamed)) for loss in self.losses.values()]
        self.is_going_on = self.is_cut_short = True
        try:
            with self.log.tentatively():
                yield
        finally:
            self.is_going_on = self.is_cut_short = False
            for loss, before in blamed:
                loss.blamed = before

    def untaken(self, is_wanted: Callable[[str], bool], seen: Iterable[Span]) -> Span | None:
        """The one line on the way to the loss that has such a method, apart from those that were seen."""
        running = [frame.f_code for frame in outwards(sys._getframe()) if self.frames.is_user(frame)]
        lines = ways_to_the_loss(
            self.frames, dict.fromkeys([*running, *self.timeline.functions()]), is_wanted
        )
        seen = list(seen)
        lines = [line for line in lines if not any(map(line.shares_a_row, seen))]
        return lines[0] if len(lines) == 1 else None

    def flagged(self, code: str) -> list[Finding]:
        return [finding for finding in self.suspected if finding.code == code]

    def safely(self, observe: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the tracer's own work unseen by any mode. A fault in it ends the trace, never the program."""
        if not self.is_observing:
            return None
        try:
            with internals.unseen_by_modes():
                return observe(*args, **kwargs)
        except Exception as error:
            self.give_up(error)
            return None

    def contained(self, work: Callable[..., Any], /, *args: Any) -> Any:
        """The same for work that needs no hiding, and that is still done after a fault."""
        try:
            return work(*args)
        except Exception as error:
            self.give_up(error)
            return None

    def give_up(self, error: Exception) -> None:
        self.is_observing = self.is_deep = False
        self.log.gap(own_fault(error))

    def probe(self, node: Any, then: Callable[[Readings, Readings], None]) -> None:
        """Measure the gradients that a node of the graph receives and passes on."""

        def split(received: int, readings: Readings) -> None:
            then(readings[:received], readings[received:])

        def hook(passed_on: tuple[Any, ...], received: tuple[Any, ...]) -> None:
            if self.in_backward:
                self.safely(self.meter.largest_later, [*received, *passed_on], partial(split, len(received)))

        node.register_hook(hook)

    def after_import(self, name: str, patch: Callable[[ModuleType], object]) -> None:
        waiting = AfterImport(name, partial(self.contained, patch))
        self.cheap.callback(waiting.stop)
        waiting.start()

    def before(self, owner: Any, name: str, observe: Callable[..., Any]) -> None:
        """Show each call of a function to `observe`, for the whole run."""

        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self.safely(observe, *args, **kwargs)
            return original(*args, **kwargs)

        if hasattr(owner, name):  # older releases of torch lack some
            wrap(self.cheap, owner, name, around)

    def after(self, owner: Any, name: str, observe: Callable[..., Any]) -> None:
        """The same once the call has returned. `observe` gets its result first."""

        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self.safely(observe, result, *args, **kwargs)
            return result

        if hasattr(owner, name):
            wrap(self.cheap, owner, name, around)


class Watcher:
    """Looks for one family of symptoms. The tracer calls these in the order in which things happen."""

    calls: Collection[str] | None = None  # the only names that `on_call` wants, if it is that simple

    def __init__(self, run: Run) -> None:
        self.run, self.log, self.ledger = run, run.log, run.ledger

    def start(self) -> None:
        """Add patches of its own."""

    def on_call(self, call: TorchCall) -> None:
        """Any call of torch's, in the deep tier."""

    def on_write(self, call: TorchCall) -> None:
        """A call that changed its first argument, in the deep tier."""

    def before_backward(self, roots: list[torch.Tensor]) -> None: ...

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None:
        """The weights are still the old ones. With a closure, the gradients are yet to come."""

    def on_step(self, step: OptimizerStep) -> None: ...

    def after_update(self, optimizer: Optimizer) -> None: ...

    def after_scaler(self, scaler: object, optimizer: Any) -> None:
        """A `GradScaler` has taken a step or skipped it. The optimizer may be a wrapper."""

    def after_engine(self, engine: Any, is_skipped: bool) -> None:
        """A DeepSpeed engine has taken a step, or has skipped it for a gradient that is not finite."""

    def after_clearing(self, owner: Optimizer | torch.nn.Module, at: Span | None) -> None:
        """Its `zero_grad` has run."""

    def before_mode(self, module: torch.nn.Module, trains: bool) -> None:
        """`train` or `eval` is called on it, and not by its parent."""

    def after_mode(self) -> None: ...

    def on_grad_off(self, at: Span) -> None:
        """The user's code switches gradients off."""

    def on_error(self, error: BaseException, at: Span) -> None:
        """The program raised. `at` is the user's innermost line in the traceback."""

    def conclude(self) -> None:
        """At the end, and now and then before it, when it must change nothing but the log."""


EVENTS = [name for name, value in vars(Watcher).items() if callable(value) and not name.startswith("_")]


def listeners_for(event: str, watchers: Iterable[Watcher]) -> list[Callable[..., None]]:
    return [
        getattr(each, event) for each in watchers if getattr(type(each), event) is not getattr(Watcher, event)
    ]


def listeners_for_call(watchers: Iterable[Watcher], name: str) -> list[Callable[..., None]]:
    return listeners_for("on_call", (each for each in watchers if each.calls is None or name in each.calls))
