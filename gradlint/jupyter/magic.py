"""The `%gradcheck` magic: its forms, and its place in the shell."""

from __future__ import annotations

import re
from typing import Any

from IPython.core import magic_arguments
from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class

from gradlint.core.data import BadFile
from gradlint.jupyter.answer import show_state
from gradlint.jupyter.history import CellHistory, has_code
from gradlint.jupyter.live import LiveTracer
from gradlint.jupyter.replays import CellReplayer
from gradlint.lint.policy import Policy
from gradlint.lint.request import Request
from gradlint.trace import TorchMissing, require_torch

REPLAY_STEPS = 3
BELOW_THE_MAGIC = re.compile(r"^[ \t]*%%?gradcheck\b(?![^#\n]*--(?:on|off|state)).*((?s:.*))", re.MULTILINE)


@magics_class
class GradCheck(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.history = CellHistory(shell)
        self.live = LiveTracer(self.history)
        self.callbacks = [
            ("pre_run_cell", self.history.before_cell),
            ("pre_run_cell", self.live.before_cell),
            ("post_run_cell", self.history.after_cell),
            ("post_run_cell", self.live.after_cell),
        ]

    @magic_arguments.magic_arguments()
    @magic_arguments.argument("--cell", type=int, metavar="N", help="replay In[N]")
    @magic_arguments.argument("--steps", type=int, metavar="N", help=f"replay N steps, not {REPLAY_STEPS}")
    @magic_arguments.argument("--on", action="store_true", help="trace every cell from now on")
    @magic_arguments.argument("--off", action="store_true", help="stop tracing every cell")
    @magic_arguments.argument("--state", nargs="+", metavar="MODEL", help="show this model's parameters")
    @line_cell_magic
    def gradcheck(self, line: str, cell: str | None = None) -> None:
        """Find why a gradient does not reach what you mean to train.

        %gradcheck, alone in a cell
            Lints the cells run so far, replays the flagged ones and the one that failed
            under the tracer, and rolls back. --cell and --steps choose.
        %gradcheck above code, or %%gradcheck
            Traces that cell as it really runs; nothing is replayed or rolled back.
        %gradcheck --on, %gradcheck --off
            Traces every cell, and speaks only when a run confirms an error or a warning.
        %gradcheck --state model
            Shows the state of each parameter of that model now, and runs nothing.
        """
        options = magic_arguments.parse_argstring(self.gradcheck, line.partition("#")[0])
        chooses_a_replay = options.cell is not None or options.steps is not None
        if options.on + options.off + bool(options.state) + chooses_a_replay > 1:
            raise UsageError("--on, --off and --state each go without other options")
        if options.steps is not None and options.steps < 1:
            raise UsageError("--steps must be at least 1")
        try:
            require_torch()
            Policy(Request()).prepare()
        except (TorchMissing, BadFile) as error:
            raise UsageError(str(error)) from None
        below = BELOW_THE_MAGIC.search(self.history.latest()[1])
        if options.on or options.off:
            self._switch(options.on)
        elif options.state:
            self._state(" ".join(options.state))
        elif not has_code(cell or (below[1] if below else "")):
            self.live.finish()  # a replay has a tracer of its own
            CellReplayer(self.history).run(options.cell, options.steps or REPLAY_STEPS)
        elif chooses_a_replay:
            raise UsageError(
                "--cell and --steps choose a replay, so they need `%gradcheck` alone in its cell"
            )
        elif not self.live.is_requested:
            print("gradcheck: tracing this cell as it runs; nothing is replayed or rolled back.")
            self.live.trace_this_cell()
        if cell:  # only from `run_cell_magic`: a typed `%%gradcheck` has become the line form
            self.history.shell.run_cell(cell)

    def _switch(self, on: bool) -> None:
        if on:
            print("gradcheck: tracing every cell until `%gradcheck --off`, and speaking only of faults.")
        else:
            print("gradcheck: no longer tracing every cell.")
        self.live.switch(on)

    def _state(self, expression: str) -> None:
        from gradlint.trace.state import NotAModule, state_of

        try:
            model = eval(expression, self.history.shell.user_ns)
        except Exception as error:
            raise UsageError(f"cannot find `{expression}`: {type(error).__name__}: {error}") from None
        print(f"gradcheck: reading the parameters of `{expression}` as they are now; nothing is run.")
        try:
            show_state(state_of(model))
        except NotAModule as error:
            raise UsageError(f"`{expression}` is not a model: {error}") from None


def _cell_form_as_line_form(lines: list[str]) -> list[str]:
    """`%%gradcheck` becomes `%gradcheck`, so that the body runs as an ordinary cell, `await` and all."""
    if not lines or lines[0].split()[:1] != ["%%gradcheck"]:
        return lines
    other_magic = [line for line in lines[1:2] if line.startswith("%%")]  # it must stay first
    return [*other_magic, lines[0][1:], *lines[1 + len(other_magic) :]]


def load(shell: Any) -> None:
    magics = GradCheck(shell)
    shell.register_magics(magics)
    for event, callback in magics.callbacks:
        shell.events.register(event, callback)
    shell.input_transformers_cleanup.append(_cell_form_as_line_form)


def unload(shell: Any) -> None:
    magics = shell.magics_manager.registry.pop(GradCheck.__name__)
    for kind in ("line", "cell"):
        del shell.magics_manager.magics[kind]["gradcheck"]
    for event, callback in magics.callbacks:
        shell.events.unregister(event, callback)
    shell.input_transformers_cleanup.remove(_cell_form_as_line_form)
    magics.live.finish()
