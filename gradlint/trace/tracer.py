"""The tracer: it hooks into torch, hands what happens to the observers, and changes nothing.

The deep tier, a function mode and a module hook, carries provenance through the first steps. The cheap
tier counts steps and watches `.grad` for the rest of the run.
"""

from __future__ import annotations

import math
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import Any

import torch
from torch.nn import Parameter
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradlint.core import facts
from gradlint.core.finding import Finding, Span
from gradlint.core.observation import ParameterState, Trace
from gradlint.core.text import counted
from gradlint.trace import adapters, intercept, losses
from gradlint.trace.frames import CellFinder, Frames, outwards, package_of
from gradlint.trace.grad_reads import GradReads
from gradlint.trace.intercept import Observer, name_of, tensors_in
from gradlint.trace.log import Log
from gradlint.trace.models import Models, named_parameters
from gradlint.trace.partitions import Partitions
from gradlint.trace.provenance import Operand, Provenance
from gradlint.trace.startup import Stop, insisting

DEEP_STEPS = 3  # with warm-up, LoRA's A gets its first gradient in the third
DEEP_PASSES = 32  # for programs that seldom or never step
UNFOLLOWED = facts.words("metadata", "fresh") | {"grad", "grad=", "backward"}
_running: weakref.WeakSet[Tracer] = weakref.WeakSet()


class Tracer:
    def __init__(
        self,
        suspected: Sequence[Finding] = (),
        stop_after: int | None = None,
        most_idle_passes: int | None = None,
        find_cell: CellFinder | None = None,
        start: Span | None = None,
    ) -> None:
        self.frames = Frames(find_cell)
        self.trace = Trace(start=start or self.frames.here() or Span(""))
        self.log = Log(self.trace)
        self.models = Models(self.frames)
        self.provenance = Provenance(self.frames)
        self.losses = losses.Losses(self.log, self.models, self.provenance)
        self.grad_reads = GradReads(self.log, self.models, self.frames)
        watched = [span for finding in suspected if finding.code == "GL801" for span in finding.spans]
        self.partitions = Partitions(self.log, self.models, self.frames, watched)
        self._awaited = [each for each in suspected if each.fails and each.code in ("GL201", "GL801")]
        self._stop_after, self._most_idle_passes = stop_after, most_idle_passes
        self._mode = _Mode(self)
        self._cheap, self._deep = ExitStack(), ExitStack()
        self._observing = self._has_halted = False
        self._steps: dict[int, tuple[int, int]] = {}  # optimizer id -> its steps, and the pass of its last
        self._idle_passes = self._backward_depth = 0
        self._leaves: list[torch.Tensor] = []  # of the backward pass that is running
        self.is_updating = False  # inside an optimizer's arithmetic, where there is nothing to see

    def __enter__(self) -> Tracer:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.stop(error)

    def start(self) -> None:
        self._thread, self._graphs = threading.get_ident(), _compiled_graphs()
        self._observing = True
        _running.add(self)
        self._cheap.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._cheap.enter_context(register_optimizer_step_post_hook(self._after_step))
        self._cheap.enter_context(intercept.patched(Parameter, "grad", self._watched_grad()))
        intercept.wrap(self._cheap, torch.autograd, "backward", self._backward)
        self._deep.enter_context(register_module_forward_pre_hook(self._before_forward))
        intercept.keep_fast_paths(self._deep)
        intercept.wrap(self._deep, torch.utils, "swap_tensors", self._swap_tensors)
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
        self._mode.push_on()

    def stop(self, error: BaseException | None = None) -> None:
        """Take everything out of torch, and conclude. `error` is what the program raised, if anything."""
        try:
            self._leave_deep_tier()
        finally:
            self._cheap.close()
        if error is not None:
            self.safely(self._explain, error)
        self.safely(self._conclude)
        self._observing = False

    def safely(self, observe: Callable[..., Any], *args: Any) -> Any:
        """Run the tracer's own work unseen by any mode. A fault in it ends the trace, never the program."""
        if not self._observing:
            return None
        try:
            with torch._C.DisableTorchFunction():
                return observe(*args)
        except Exception as error:
            self._observing = self._mode.active = False
            self.log.gap(f"the tracer stopped observing, because of a bug in gradlint: {error!r}")
            return None

    # Calls

    def before_call(self, name: str, args: Sequence[Any]) -> list[Operand]:
        if name == "_set_grad_enabled":
            self.provenance.grad_mode_changed()
        elif name in ("requires_grad=", "requires_grad_") and len(args) > 1 and not args[1]:
            self.models.note_freeze(args[0])
        return self.provenance.operands(tensors_in(args))

    def after_call(self, name: str, operands: list[Operand], result: Any, raised: bool) -> None:
        self.partitions.note(name, [operand.tensor for operand in operands], result, raised)
        if not raised and facts.of_operation(name) != "size":
            self.provenance.record(name, operands, result)

    def _before_forward(self, module: torch.nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling() and self._observing:
            self.is_updating = False
            self.models.note_call(module)

    def _swap_tensors(self, swap: Callable[..., None], *tensors: torch.Tensor) -> None:
        self.provenance.forget(*tensors)  # it refuses a tensor that has a weak reference
        swap(*tensors)

    def _watched_grad(self) -> property:
        inner: Any = vars(Parameter).get("grad") or torch.Tensor.grad

        def read(parameter: Parameter) -> Any:
            value = inner.__get__(parameter)
            if not torch.compiler.is_compiling() and self.frames.is_user(frame := sys._getframe(1)):
                self.safely(self.grad_reads.note, parameter, value is None, frame)
            return value

        return property(read, inner.__set__, inner.__delete__)

    # Backward passes and steps

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        """Reentrant checkpoints nest passes, on the device's thread under CUDA; the outermost counts."""
        roots = tensors_in([tensors])
        is_deep = self._mode.active
        if is_deep:
            self.safely(self._reach, roots)
        self._backward_depth += 1
        try:
            backward(tensors, *args, **kwargs)
        finally:
            self._backward_depth -= 1
            if not self._backward_depth:
                self.trace.backward_passes += 1  # counted even after a fault, since stopping depends on it
                self._idle_passes += 1
                self.safely(self._after_backward, roots if is_deep else [])
        if not self._backward_depth and self._idle_passes >= (self._most_idle_passes or math.inf):
            self._halt(f"after {counted(self._idle_passes, 'backward pass')} with no optimizer step")

    def _reach(self, roots: list[torch.Tensor]) -> None:
        self._leaves += losses.leaves(roots)

    def _after_backward(self, roots: list[torch.Tensor]) -> None:
        reached, self._leaves = self._leaves, []
        self.models.reached.update(map(id, reached))
        at = self.grad_reads.backward_at = self.frames.here() or self.trace.start
        self.grad_reads.by_deepspeed = any(
            package_of(each) == "deepspeed" for each in outwards(sys._getframe())
        )
        if not roots:
            return
        if threading.get_ident() != self._thread:
            self.log.gap("a backward pass ran on another thread")
            return
        is_early = self.trace.backward_passes <= DEEP_PASSES
        has_dead_adapters = is_early and adapters.examine(self.log, self.models, at)
        if is_early:
            self._list_parameters()
        if len(roots) == 1:
            self.losses.examine(roots[0], reached, at, has_dead_adapters)
        self.models.end_pass()

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            # Lightning runs the forward pass inside the step, as its closure.
            self.is_updating = not any(map(callable, (*args[1:], *kwargs.values())))

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self.is_updating, self._idle_passes = False, 0
        # Subclasses and ZeRO call `step` several times for one update, with no backward pass between.
        steps, last_pass = self._steps.get(id(optimizer), (0, -1))
        if last_pass != self.trace.backward_passes or not last_pass:
            self._steps[id(optimizer)] = steps + 1, self.trace.backward_passes
            self.trace.steps = max(self.trace.steps, steps + 1)
        if self._mode.active:
            self.safely(self._note_step, optimizer)
            if self.safely(self._has_seen_enough) and threading.get_ident() == self._thread:
                self._leave_deep_tier()
        if self._stop_after and self.trace.steps >= self._stop_after:
            self._halt(f"after {counted(self.trace.steps, 'optimizer step')}")

    def _halt(self, when: str) -> None:
        if self._has_halted:
            self._cheap.enter_context(
                insisting(Stop(when), filter(self.frames.is_user, outwards(sys._getframe())))
            )
        self._has_halted = True
        raise Stop(when)

    def _note_step(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.models.optimized.update(map(id, parameters))
        self.losses.after_step(had_gradients=any(parameter.grad is not None for parameter in parameters))

    def _has_seen_enough(self) -> bool:
        """The deep tier stays on past its first steps while a flagged line has yet to run."""
        if self.trace.steps < DEEP_STEPS and self.trace.backward_passes < DEEP_PASSES:
            return False
        ran = [span for each in self.trace.observations for span in each.spans]
        ran += [cut.span for cut in self.provenance.generations()]
        return all(any(finding.span.shares_a_row(span) for span in ran) for finding in self._awaited)

    def _leave_deep_tier(self) -> None:
        self._mode.take_off()
        self._deep.close()
        self.provenance.clear()

    # The end

    def _list_parameters(self) -> None:
        if parameters := named_parameters(self.models.roots()):
            reached = self.models.reached
            self.trace.parameters = [
                ParameterState(n, p.requires_grad, id(p) in reached) for n, p in parameters
            ]

    def _explain(self, error: BaseException) -> None:
        innermost: TracebackType | None = None
        entry = error.__traceback__
        while entry:
            innermost = entry if self.frames.is_user(entry.tb_frame) else innermost
            entry = entry.tb_next
        if innermost is None:
            return
        at = self.frames.span(innermost.tb_frame, innermost.tb_lasti, innermost.tb_lineno)
        self.grad_reads.explain(error, at)
        if isinstance(error, ValueError) and "empty parameter list" in str(error):
            self.losses.explain_empty_optimizer(innermost.tb_frame, at)
        is_explained = self.trace.gaps or any(each.finding for each in self.trace.observations)
        if "does not require grad" in str(error) and not is_explained:
            self.losses.unexplained(at)

    def _conclude(self) -> None:
        self.losses.conclude()
        self.grad_reads.conclude()
        if not self.trace.parameters:
            self._list_parameters()
        is_compiled = any(hasattr(root, "_orig_mod") for root in self.models.roots())
        if is_compiled or _compiled_graphs() > self._graphs:
            self.log.gap("the tracer does not see inside `torch.compile`")


class _Mode(Observer):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self.active or self.tracer.is_updating:
            return func(*args, **kwargs)
        tracer = self.tracer
        name = tracer.safely(name_of, func)
        if name in UNFOLLOWED:
            return func(*args, **kwargs)
        operands = tracer.safely(tracer.before_call, name, (*args, *kwargs.values()))
        try:
            result = func(*args, **kwargs)
        except Exception:
            tracer.safely(tracer.after_call, name, operands, None, True)
            raise
        if operands:
            tracer.safely(tracer.after_call, name, operands, result, False)
        return result


def _compiled_graphs() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0


def _go_inert() -> None:
    """A forked DataLoader worker inherits the hooks, and has no one to report to."""
    for tracer in _running:
        tracer._observing = tracer._mode.active = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_go_inert)
