"""Optimizers and clipping: what each is given, and when it is used."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import (
    Accumulates,
    Clipped,
    Grouped,
    Optimizes,
    SchedulerStepped,
    Stepped,
    Zeroed,
)
from gradlint.analysis.domain.structure import carried, flattened
from gradlint.analysis.domain.values import (
    NONE,
    REST,
    Const,
    Either,
    Map,
    Marks,
    Obj,
    Param,
    Ref,
    Seq,
    Source,
    Tensor,
    Value,
    data,
    options,
    unknown,
)
from gradlint.analysis.libraries import closures, kinds, scalers
from gradlint.analysis.libraries.effects import LibraryCall, constructor, effect
from gradlint.analysis.python import containers
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.syntax import tree

PARAMS = "params"
PRESUMED_STEP, PRESUMED_SETTING = object(), object()  # on what may be an optimizer
ACCUMULATES = object()  # on an accelerator
SCALES = object()  # on an accelerator


@constructor("optimizer")
def _optimizer(m: Machine, call: LibraryCall) -> None:
    """One of the project's own class is made where that is called, not in its `__init__`."""
    made = call.receiver.site
    site = made if isinstance(made, tree.Call) else call.site
    has_no_rate = call.for_property("fixed-rate", "rate") == Const(0) and not call.receiver.cls
    hold(m, call.receiver, call.value("parameters"), site, has_no_rate)
    closures.configure(call)


@effect("add-group")
def _add_group(m: Machine, call: LibraryCall) -> Value:
    hold(m, call.receiver, call.value("group"), call.site)
    return NONE


def add_by_hand(m: Machine, part: Obj, added: Value, site: tree.Node) -> None:
    """What is put anywhere in an optimizer's `param_groups` is stepped."""
    root, *inner = structure.lineage(part)
    if inner and kinds.is_optimizer(root) and any(isinstance(each, Param) for each in flattened([added])):
        hold(m, root, containers.concatenate(m, [added]) if isinstance(added, Seq) else added, site)  # unread


def listed_in(m: Machine, part: Obj) -> list[Value]:
    """The parameters in `group["params"]`, for any of an optimizer's `param_groups`."""
    root, *inner = structure.lineage(part)
    labels = [each.label for each in inner[-3:]]
    if labels[::2] != ["param_groups", f"[{PARAMS}]"] or not labels[1].startswith("[?"):
        return []
    if m.function and m.history.instance and kinds.is_optimizer(m.history.instance):  # it may hold any model
        return [Param(Obj(is_module=True), "", m.function.node, object(), m.path)]
    if len(inner) > 3:
        return []
    settings = [each for each in m.history.every(Optimizes) if each.optimizer is root]
    is_known = not any(each.is_open or each.tensors for each in settings)
    return [parameter for each in settings for parameter in each.parameters] if is_known else []


def presume(m: Machine, made: Obj, args: Arguments) -> None:
    """What an unknown call makes of parameters may be an optimizer; of a model, if it is used as one."""
    if hasattr(list, getattr(args.site, "method", "")):
        return  # they are only being gathered
    found = [each for value in args.values for each in _contents(m, value, None)]
    if parameters := tuple(each for each in found if isinstance(each, Param)):
        groups = tuple(each for each in found if isinstance(each, Map))
        is_open = not _is_given_only_parameters(m, args)
        for value in args.values:
            containers.note_if_spent(m, value, args.site)
        m.record(Optimizes(args.site, m.path, made, parameters, (), groups, is_open))
    elif models := [each.wraps or each for each in found if isinstance(each, Obj) and each.is_module]:
        parameters = tuple(Param(each, "", args.site, object(), picked=True) for each in models)
        made.attrs[PRESUMED_SETTING] = Marks(
            (Optimizes(args.site, m.path, made, parameters, (), (), is_open=True),)
        )


def _is_given_only_parameters(m: Machine, args: Arguments) -> bool:
    """As torch's optimizers are: one argument has the parameters, and the rest is settings."""
    lists = [
        value
        for value in args.values
        if any(isinstance(each, Param) or getattr(each, "is_module", False) for each in flattened([value]))
    ]
    return len(lists) == 1 and all(isinstance(each, (Param, Map)) for each in _contents(m, lists[0], None))


def _note_use(m: Machine, optimizer: Obj) -> None:
    if optimizer.is_module:
        return
    presumed = optimizer.attrs.get(PRESUMED_SETTING)
    if isinstance(presumed, Marks) and kinds.USED_AS_OPTIMIZER not in optimizer.attrs:
        m.record(presumed.marks[0])
    optimizer.attrs[kinds.USED_AS_OPTIMIZER] = NONE


def hold(m: Machine, optimizer: Obj, listed: Value, site: tree.Node, has_no_rate: bool = False) -> None:
    found = _contents(m, listed, site)
    for group in (each for each in found if isinstance(each, Map)):
        given = group.cells.get(PARAMS, NONE)
        if any(isinstance(each, Seq) and each.lazy for each in options(given)):  # torch lists them in place
            m.state.set(group.cells, PARAMS, containers.concatenate(m, [given]))
    m.record(
        Optimizes(
            site,
            m.path,
            optimizer,
            parameters=tuple(each for each in found if isinstance(each, Param)),
            tensors=tuple(each.node for each in found if isinstance(each, Tensor) and each.node),
            groups=tuple(each for each in found if isinstance(each, Map)),
            is_open=any(not _is_known(each) for each in found),
            has_no_rate=has_no_rate and all(isinstance(each, Param) for each in found),
        )
    )


def _is_known(value: Value) -> bool:
    return isinstance(value, (Param, Map)) or bool(
        isinstance(value, Tensor) and value.node and value.node.source
    )


def _contents(m: Machine, listed: Value, reader: tree.Node | None) -> list[Value]:
    """The parameters and groups in an optimizer's argument, and whatever else is there."""
    found = list(dict.fromkeys(_nested(m, listed, depth=5)))
    # A branch that has used an iterator up may have put a list in its place.
    is_replaced = isinstance(listed, Either) and any(
        isinstance(o, Seq) and not o.lazy for o in listed.options
    )
    if reader and not is_replaced:
        for each in found:
            containers.consume(m, each, reader)
    return [each for each in found if not isinstance(each, Seq)]


def _nested(m: Machine, listed: Value, depth: int) -> Iterator[Value]:
    if not depth:
        yield unknown()
    elif isinstance(listed, Either):
        for option in listed.options:
            if option != NONE:
                yield from _nested(m, option, depth)
    elif isinstance(listed, Map):
        yield listed
        yield from _nested(m, listed.cells.get(PARAMS) or listed.cells.get(REST, unknown()), depth - 1)
    elif isinstance(listed, Seq):
        yield listed
        for each in containers.iterate(m, listed).values:
            yield from _nested(m, each, depth - 1)
    else:
        yield listed


def note_group(m: Machine, group: Map, site: tree.Node) -> None:
    m.record(Grouped(site, m.path, group, m.frame.start.time))


@effect("step")
def _step(m: Machine, call: LibraryCall) -> Value | None:
    """Schedulers and environments have a `step` too, but only a scaler's is given an optimizer."""
    receiver, given = call.receiver, call.args.values
    if kinds.SCHEDULES in receiver.attrs:
        m.record(SchedulerStepped(call.site, m.path, bool(given)), receiver)
    closure = closures.among(call)
    closures.run(m, call, closure)
    if given and not (closure or kinds.is_optimizer(receiver)):
        stepped = [each for each in options(given[0]) if isinstance(each, Obj)]
        if not (scalers.is_one(receiver) or any(map(kinds.is_optimizer, stepped))):
            _presume_step(m, Stepped(call.site, m.path_given(receiver), receiver))
            if len(given) == 1:
                for each in stepped:
                    _presume_step(m, Stepped(call.site, m.path, each, by_scaler=True))
            return None
        is_on = scalers.DISABLED not in receiver.attrs
        scaler = receiver if is_on and scalers.is_one(receiver) else None
        for each in stepped:
            _note_use(m, each)
            m.record(Stepped(call.site, m.path, each, is_on, scaler))
        return data()
    if receiver.source is Source.BUILT and not (
        receiver.parent or kinds.is_optimizer(receiver) or receiver.is_module or receiver.cls
    ):
        return data()
    _note_use(m, receiver)
    m.record(Stepped(_outermost_site(m, call), m.path_given(receiver), receiver))
    return data()


def _outermost_site(m: Machine, call: LibraryCall) -> tree.Node:
    """Where an optimizer's own method passes the call on, its caller's line is the one to name."""
    site = call.site
    for frame in reversed(m.frames):
        is_own = isinstance(frame.receiver, Obj) and kinds.is_optimizer(frame.receiver)
        if not (is_own and isinstance(frame.site, tree.Call) and frame.site.called == call.name):
            break
        site = frame.site
    return site


def _presume_step(m: Machine, step: Stepped) -> None:
    """What has a `step` with arguments, or is given to one, is an optimizer if it is also cleared."""
    if m.marks(step.optimizer, Zeroed):
        m.record(step)
    else:
        m.state.set(step.optimizer.attrs, PRESUMED_STEP, Marks((step,)))


@effect("zero-grad")
def _zero_grad(m: Machine, call: LibraryCall) -> Value:
    receiver = call.receiver
    if isinstance(presumed := receiver.attrs.get(PRESUMED_STEP), Marks) and not m.marks(receiver, Zeroed):
        m.record(presumed.marks[-1])
    _note_use(m, receiver)
    keeps = call.flag("drops", default=True) is not True
    m.history.has_left_zeros |= keeps
    m.mark(receiver, Zeroed(_outermost_site(m, call), m.path_given(receiver), receiver, keeps_tensors=keeps))
    return NONE


@effect("clip")
def _clip(m: Machine, call: LibraryCall) -> Value:
    listed = call.given("parameters")
    found = _contents(m, listed, call.site) if listed else []
    modules = tuple(each.owner if isinstance(each, Param) else unknown() for each in found)
    limit = call.given("limit")
    is_huge = isinstance(limit, Const) and (
        limit.value == "inf" or (isinstance(limit.value, (int, float)) and limit.value >= 1e5)
    )
    only_measures = is_huge or (isinstance(limit, Ref) and limit.name.endswith(".inf"))
    is_part_of_a_step = any(isinstance(f.receiver, Obj) and kinds.is_optimizer(f.receiver) for f in m.frames)
    if not (only_measures or is_part_of_a_step):
        is_plain = "plain" in call.fact.traits and not carried([limit or NONE])
        m.record(Clipped(call.site, m.path, modules, is_plain, "elementwise" in call.fact.traits, limit))
    return data()


@effect("accumulate")
def _accumulate(m: Machine, call: LibraryCall) -> Value | None:
    """An accelerator that was made out of sight is taken to accumulate, since the block is there."""
    receiver = call.receiver
    is_known = facts.for_call(f"{receiver.type}.accumulate") is not None
    if not is_known and (receiver.type or receiver.cls or not call.args.values or carried(call.args.values)):
        return None
    if ACCUMULATES in receiver.attrs or not (is_known and receiver.source is Source.BUILT):
        models = tuple(each.wraps or each for each in flattened(call.args.values) if isinstance(each, Obj))
        owner = None if is_known else receiver
        m.record(Accumulates(call.site, m.path, models, owner, receiver.attrs.get(ACCUMULATES)))
    return data()
