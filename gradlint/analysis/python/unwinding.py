"""`try`, `raise` and `finally`: what runs when a block is left early.

`finally` and `__exit__` run once for all the ways out of their block.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.joins import join
from gradlint.analysis.domain.state import Changes
from gradlint.analysis.domain.values import Ambient, Assumed, Param
from gradlint.analysis.python.machine import Machine, OpenTry
from gradlint.syntax import tree

Action = Callable[[], bool]  # says whether control reaches its end


def run_try(m: Machine, node: tree.Try) -> bool:
    def attempt() -> bool:
        # Trying one parameter at a time is a way of testing for None.
        held = (value for value in m.frame.scope.cells.values() if isinstance(value, Param))
        m.path |= {(paths.Guard(value.identity, "grad"), True) for value in held}
        return m.run(node.body)

    handlers = [partial(m.run, block) for block in node.handlers]
    body = partial(catching, m, node.body, attempt, handlers) if handlers else partial(m.run, node.body)
    return with_cleanup(m, body, partial(m.run, node.finally_)) if node.finally_ else body()


def catching(m: Machine, block: tree.Block, attempt: Action, handlers: Sequence[Action]) -> bool:
    """Handlers start from where a block must raise. If it need not, they start from before it."""
    this, exits = OpenTry(m.state.checkpoint(), block[-1]), _count_exits(m)
    m.frame.tries.append(this)
    is_reached = attempt()
    m.frame.tries.pop()
    outcomes, ambient = [m.state.changes(this.start)] * is_reached, m.ambient
    must_raise = bool(this.raises) and not is_reached and _count_exits(m) == exits
    for handler in handlers:
        m.state.merge(this.start, this.raises if must_raise else [])
        if not (must_raise and len(handlers) == 1):
            m.path |= {(object(), True)}
        if is_reached and not ambient.off:  # it may have been switched on before the exception
            m.state.set(m.world.attrs, Ambient, join(m.ambient, ambient))
        if handler():
            outcomes.append(m.state.changes(this.start))
    m.state.merge(this.start, outcomes)
    return bool(outcomes)


def note_raise(m: Machine) -> None:
    m.history.raises.add(m.path)
    if caught := _catcher(m):
        caught.raises.append(m.state.changes(caught.start))


def is_last_in_try(m: Machine, call: tree.Node) -> bool:
    return bool(m.frame.tries) and m.frame.tries[-1].last is call


class Exits:
    """The ways out of a block. Its cleanup runs once for them all, and each gets the cleanup's changes."""

    def __init__(self, m: Machine) -> None:
        lists = [
            m.frame.returns,
            *(each for loop in m.frame.loops[-1:] for each in (loop.breaks, loop.continues)),
        ]
        lists += [caught.raises] if (caught := _catcher(m)) else []
        self.m, self.start = m, m.state.checkpoint()
        self.lists = [(each, len(each)) for each in lists]
        self.early: list[Changes] = []
        self.at_end: list[Changes] = []
        self.before_cleanup: Changes = {}

    def run(self, block: Action) -> bool:
        """Says whether the block is left at all, and goes on in a state that covers every way."""
        state = self.m.state
        begun, is_reached = state.checkpoint(), block()
        self.early = [changes for each, length in self.lists for changes in each[length:]]
        at_end = [state.changes(self.start)] if is_reached else []
        self.at_end += at_end
        if self.early:
            state.merge(begun, self.early + at_end)
            self.before_cleanup = state.changes(self.start)
        return is_reached or bool(self.early)

    def finish(self) -> bool:
        if self.early:
            now = self.m.state.changes(self.start)
            done = {
                place: value for place, value in now.items() if value is not self.before_cleanup.get(place)
            }
            done.pop((self.m.world.attrs, Assumed), None)
            for changes in self.early + self.at_end:
                changes.update(done)
            self.m.state.merge(self.start, self.at_end)
        return bool(self.at_end)


def with_cleanup(m: Machine, block: Action, cleanup: Action) -> bool:
    exits = Exits(m)
    exits.run(block)
    replaced = [len(each) for each, _ in exits.lists]
    if cleanup():
        return exits.finish()
    for (each, first), last in zip(exits.lists, replaced, strict=True):  # by the cleanup's own way out
        del each[first:last]
    return False


def _catcher(m: Machine) -> OpenTry | None:
    """Only in the running function and its caller: noting every `raise` under a program's `try` is slow."""
    return next((frame.tries[-1] for frame in m.frames[:-3:-1] if frame.tries), None)


def _count_exits(m: Machine) -> int:
    return len(m.frame.returns) + sum(len(loop.breaks) + len(loop.continues) for loop in m.frame.loops)
