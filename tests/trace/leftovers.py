"""Finds what a trace leaves in its process. As a program, it ends traces in each way and prints JSON."""

import gc
import json
import random
import signal
import statistics
import sys
import threading
import time
import warnings
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from itertools import pairwise
from types import ModuleType

import torch
import torch.utils.checkpoint
from torch import nn

import gradlint

TRIALS = 600
PHASES = ["entering", *(f"step {number}" for number in range(1, 11)), "leaving"]
HOOK_MODULES = (nn.modules.module, import_module("torch.optim.optimizer"))
OWNERS = (
    *HOOK_MODULES,
    *(torch, torch.Tensor, nn.Parameter, nn.Module, nn.functional, nn.parallel.DistributedDataParallel),
    *(torch.optim.Optimizer, torch.optim.SGD, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler),
    *(torch.autograd, torch.autograd.Function, torch.autograd.graph, torch.autograd.grad_mode),
    *(each for each in vars(torch.autograd.grad_mode).values() if isinstance(each, type)),
    *(nn.utils, nn.utils.clip_grad, torch.utils, torch.utils.checkpoint, torch.overrides),
    *(torch.distributed, torch.serialization, warnings, weakref),
)
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def process_state(*instances):
    """All that a tracer might change, also in these modules, parameters and optimizers: name -> objects."""
    state = {
        "function modes": torch.overrides._get_current_function_mode_stack(),
        "function modes are on": [torch._C._is_torch_function_enabled()],
        "dispatch modes": [torch._C._len_torch_dispatch_stack()],
        "grad mode": [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()],
        "warnings filters": list(warnings.filters),
        "interpreter hooks": [sys.gettrace(), sys.getprofile(), threading.gettrace(), *gc.callbacks],
        "exception hooks": [sys.excepthook, sys.unraisablehook],
        "signal handlers": [signal.getsignal(number) for number in signal.Signals],
    }
    for owner in OWNERS:
        for name, value in vars(owner).items():
            if type(value) is not ModuleType and name not in ("__warningregistry__", "__slotnames__"):
                state[f"{owner.__name__}.{name}"] = [value]
    for module in HOOK_MODULES:
        tables = {name: each for name, each in vars(module).items() if name.startswith("_global_")}
        state |= {name: list(each.items()) for name, each in tables.items() if isinstance(each, dict)}
    for number, instance in enumerate(instances):
        tables = {name: each for name, each in vars(instance).items() if "_hooks" in name}
        tables |= {name: getattr(instance, name, None) for name in TENSOR_HOOKS}
        label = f"{type(instance).__name__} {number}"
        state[label] = [type(instance), *vars(instance)]
        state |= {f"{label}.{name}": list(each or ()) for name, each in tables.items()}
    return state


def changes(before, *instances):
    now = process_state(*instances)
    return sorted(name for name in now.keys() | before.keys() if now.get(name) != before.get(name))


@contextmanager
def without_collector():
    """No collection starts by itself, and one that is asked for skips all that exists now."""
    gc.disable()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        gc.enable()


class Interrupt:
    """One Ctrl-C, sent by a timer. It is a real SIGINT, so code may put it off while it cleans up."""

    def __init__(self, timer, number):
        self.timer, self.number, self.was_sent = timer, number, False

    def after(self, seconds):
        signal.setitimer(self.timer, max(seconds, 1e-6))

    def send(self, *_):
        self.was_sent = True
        signal.raise_signal(signal.SIGINT)

    def raised_by(self, program):
        """Run a program that starts the timer, and name what it raises."""
        on_timer = signal.signal(self.number, self.send)
        on_interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            program(self)
            while not self.was_sent:
                pass
        except BaseException as error:
            return type(error).__name__
        finally:
            signal.setitimer(self.timer, 0)
            signal.signal(self.number, on_timer)
            signal.signal(signal.SIGINT, on_interrupt)
        return "nothing"


class Training:
    def __init__(self, watch):
        self.model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        self.optimizer, self.watch = torch.optim.SGD(self.model.parameters(), lr=0.01), watch
        self.instances = [*self.model.modules(), *self.model.parameters(), self.optimizer]

    def run(self, at_phase=lambda phase: None):
        at_phase("entering")
        with self.watch():
            for phase in PHASES[1:-1]:
                at_phase(phase)
                self.optimizer.zero_grad()
                self.model(torch.ones(2)).square().backward()
                nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                self.optimizer.step()
            at_phase("leaving")

    def fail(self, phase):
        """Raise from inside a torch call."""
        with suppress(RuntimeError):
            self.run(lambda now: now == phase and self.model(torch.ones(3)))
            raise AssertionError("the error did not reach the caller")

    def durations(self):
        times = []
        self.run(lambda _: times.append(time.perf_counter()))
        return [end - start for start, end in pairwise([*times, time.perf_counter()])]

    def interrupt(self, phase, delay):
        """The phase in which the interrupt was sent, and what reached the caller."""
        begun = []

        def program(interrupt):
            def at_phase(now):
                if not interrupt.was_sent:
                    begun.append(now)
                if now == phase:
                    interrupt.after(delay)

            self.run(at_phase)
            at_phase("afterwards")

        raised = Interrupt(signal.ITIMER_REAL, signal.SIGALRM).raised_by(program)
        return begun[-1], raised

    @contextmanager
    def leaving(self, left):
        """Count what the block leaves behind."""
        before, filters = process_state(*self.instances), list(warnings.filters)
        yield
        left.update(changes(before, *self.instances))
        warnings.filters[:] = filters
        torch.set_grad_enabled(True)


def main():
    Training(nullcontext).run()  # torch patches itself when it is first used
    left = {ending: Counter() for ending in ("normal end", "exception", "interrupt")}
    training, moments, hit, lost = Training(gradlint.watch), random.Random(0), Counter(), []
    with training.leaving(left["normal end"]):
        training.run()
    for phase in PHASES[1:]:
        with training.leaving(left["exception"]):
            training.fail(phase)
    with training.leaving(left["normal end"]):
        durations = map(statistics.median, zip(*(training.durations() for _ in range(9)), strict=True))
    spans = list(zip(PHASES, durations, strict=True))
    with without_collector():  # Python drops an interrupt that lands in any object's finalizer
        for phase, duration in moments.choices(spans + [spans[0], spans[-1]] * 2, k=TRIALS):
            with training.leaving(left["interrupt"]):
                phase, raised = training.interrupt(phase, moments.uniform(0, duration))
            hit[phase] += 1
            if raised != "KeyboardInterrupt":
                lost.append(f"{raised} after an interrupt in {phase}")
    return {"left": left, "hit": hit, "lost": lost}


if __name__ == "__main__":
    print(json.dumps(main()))
