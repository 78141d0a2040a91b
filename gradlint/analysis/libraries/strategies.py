"""Lightning's strategies that shard a model: DeepSpeed and FSDP."""

from __future__ import annotations

import re
from dataclasses import replace

from gradlint.analysis.domain.marks import Setup, Wrapped
from gradlint.analysis.domain.values import NONE, Cells, Const, Func, Map, Marks, Obj, Ref, Value, options
from gradlint.analysis.libraries import partitions, zero_stage
from gradlint.analysis.libraries.effects import LibraryCall, constructor
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core.events import Certainty
from gradlint.syntax import tree

DEEPSPEED = re.compile(r"deepspeed(?:_stage_(\d)\w*)?")
FSDP = re.compile(r"fsdp(?:_cpu_offload)?")
DEFAULT_STAGE = 2
CHOSEN = object()  # on a module that is being fitted: the marks that its strategy will give it
STARTED = object()


@constructor("deepspeed-strategy")
def _deepspeed(m: Machine, call: LibraryCall) -> None:
    """A configuration overrides the other arguments."""
    unstated = Obj() if call.args.spread else Const(DEFAULT_STAGE)
    stage = Const(0) if call.flag("enabled", default=True) is False else call.given("stage") or unstated
    config = call.value("config") if call.is_set("config") else _with_stage(stage)
    for setup in zero_stage.from_config(m, config, call.site):
        m.mark(call.receiver, setup)


def _with_stage(stage: Value) -> Map:
    return Map(Cells([("zero_optimization", Map(Cells([("stage", stage)])))]))


@constructor("fsdp-strategy")
def _fsdp(m: Machine, call: LibraryCall) -> None:
    sharding = call.given("strategy") or Const("FULL_SHARD")
    name = sharding.name if isinstance(sharding, Ref) else str(getattr(sharding, "value", "NO_SHARD"))
    if not name.upper().endswith("NO_SHARD"):
        keeps = call.flag("keeps-parameters", default=True) is not False
        m.mark(call.receiver, Wrapped(call.site, m.path, "fsdp", keeps_parameters=keeps))


def choose(m: Machine, trainer: Obj, strategy: Value, site: tree.Node) -> None:
    """A trainer is given its strategy by name, or as an object."""
    sure = Certainty.ALWAYS if len(options(strategy)) == 1 else Certainty.SOMETIMES
    for option in options(strategy):
        name = str(option.value) if isinstance(option, Const) else ""
        setups = m.marks(option, Setup) if isinstance(option, Obj) else []
        wraps = m.marks(option, Wrapped) if isinstance(option, Obj) else []
        if named := DEEPSPEED.fullmatch(name):
            stage = Const(int(named[1] or DEFAULT_STAGE), getattr(option, "site", None))
            setups = zero_stage.from_config(m, _with_stage(stage), site)
        elif FSDP.fullmatch(name):
            wraps = [Wrapped(site, m.path, "fsdp")]
        for setup in setups:
            m.mark(
                trainer, setup if setup.certainty is Certainty.UNSETTLED else replace(setup, certainty=sure)
            )
        for wrap in wraps:
            m.mark(trainer, wrap)


def hand_on(m: Machine, trainer: Obj, module: Obj, site: tree.Node) -> None:
    if chosen := (*m.marks(trainer, Setup), *m.marks(trainer, Wrapped)):
        m.state.set(module.attrs, CHOSEN, Marks(tuple(replace(each, site=site) for each in chosen)))


def is_sharded(module: Obj) -> bool:
    return CHOSEN in module.attrs


def start(m: Machine, module: Obj) -> None:
    """DeepSpeed takes the module only after `configure_optimizers`, which so sees whole weights."""
    chosen = module.attrs.get(CHOSEN)
    if isinstance(chosen, Marks) and STARTED not in module.attrs:
        m.state.set(module.attrs, STARTED, NONE)
        for mark in chosen.marks:
            if isinstance(mark, Setup):
                partitions.wrap_in_engine(m, module, [mark], mark.site)  # type: ignore[arg-type]
            else:
                m.mark(module, replace(mark, path=mark.path | m.path))


def call_step(m: Machine, module: Obj, step: Func, args: Arguments) -> Value:
    """A step runs inside the wrapper's `forward`, where ZeRO-3 gathers each weight that is asked for."""
    if not is_sharded(module):
        return m.call(step, args)
    with m.under(replace(m.ambient, in_forward=True)):
        return m.call(step, args)
