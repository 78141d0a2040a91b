"""GL301 to GL303: the optimizer does not hold what the model trains with."""

from collections.abc import Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import (
    Adopted,
    BackwardPass,
    By,
    Called,
    Copied,
    GradRead,
    Grouped,
    Optimizes,
    Replaced,
    Stepped,
    Stored,
    Trainable,
    Zeroed,
)
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.values import NONE, Mark, Obj, Param, Source
from gradlint.analysis.libraries import optimizers
from gradlint.checks.queries import graph, training
from gradlint.checks.queries.common import ALWAYS, SOMETIMES, fault, may
from gradlint.checks.queries.training import Holds, Training
from gradlint.core.events import Fault

FROZEN_CODES = {By.USER: "GL301", By.ADAPTER_LOAD: "GL702", By.LIBRARY: "GL704"}
GRADIENT_HOOKS = ("register_hook", "register_full_backward_hook", "register_backward_hook")
MADE = "the optimizer takes its parameters here"


def review(t: Training) -> Iterator[Fault]:
    for optimizer in t.optimizers:
        yield from _frozen(t, optimizer)
    for setting in t.history.every(Optimizes):
        yield from _outdated(t, setting)
    for backward in t.passes if t.is_whole_program else ():
        yield from () if backward.is_partial else _left_out(t, backward)
    yield from _lost_groups(t)


def _frozen(t: Training, optimizer: Obj) -> Iterator[Fault]:
    """Frozen parameters in an optimizer are harmless, unless they are all it has or a library froze them."""
    settings = t.settings(optimizer)
    held = [each for setting in settings for each in setting.parameters]
    moments: list[Mark] = [*t.steps(optimizer)] or [*settings[:1]] * all(map(training.is_filtered, held))
    if not (held and moments):
        return
    freezes = [[t.freeze(each.owner, now) for now in moments] for each in held]
    is_closed = not any(each.tensors or (each.is_open and optimizer.type) for each in settings)
    is_all = is_closed and all(map(all, freezes)) and (optimizer.type or optimizer.source is Source.BUILT)
    for parameter, (freeze, *others) in zip(held, freezes, strict=True):
        if (
            freeze
            and all(others)
            and (is_all or (freeze.by is not By.USER and not training.is_filtered(parameter)))
        ):
            way = (settings[0].site, "nothing is left to train here" if is_all else MADE)
            certainty = ALWAYS if is_all and not freeze.cause else SOMETIMES
            yield fault(
                FROZEN_CODES[freeze.by],
                "all" if is_all else "part",
                freeze.site,
                certainty,
                (freeze.cause, "the setting comes from here"),
                way,
                what=t.name(parameter.owner),
            )


def _outdated(t: Training, setting: Optimizes) -> Iterator[Fault]:
    """What happens to a model between the making of its optimizer and a step."""
    for parameter in setting.parameters if not setting.is_open else ():
        for mark, module, message in _changes(t, setting, parameter):
            steps = [each for each in t.steps(setting.optimizer) if each.time > mark.time and may(each, mark)]
            later = [each.optimizer for each in t.history.between(Optimizes, mark.time, float("inf"))]
            if steps and may(mark, setting) and not t.held(module, later) and t.trained_after(mark, module):
                code = "GL805" if message == "sharding" else "GL303"
                yield fault(
                    code,
                    message,
                    mark.site,
                    (mark.certainty if isinstance(mark, Replaced) else None) or SOMETIMES,
                    (setting.site, MADE),
                    (steps[0].site, "and steps here"),
                )


def _changes(t: Training, setting: Optimizes, held: Param) -> Iterator[tuple[Mark, Obj, str]]:
    def since(mark: Mark, module: Obj) -> bool:
        return mark.time > setting.time and (held.owner in t.above(module) or module in t.above(held.owner))

    def is_mended(replaced: Replaced, module: Obj) -> bool:
        """Whether a weight that the optimizer has is tied to it, or put back."""
        donors = (each.donor for each in t.on(Replaced, module) if each.time >= replaced.time)
        return any(each and each.born < setting.time and t.holds(setting.optimizer, each) for each in donors)

    for replaced, module in t.history.targets(Replaced):
        if (
            replaced.certainty
            and since(replaced, module)
            and not (
                replaced.by == "assignment" and (is_mended(replaced, module) or t.freeze(module, replaced))
            )
        ):
            yield replaced, module, replaced.by
    for adopted, module in t.history.targets(Adopted):
        is_new = adopted.child.born > setting.time and held.owner in t.above(module)
        if is_new and not adopted.path <= setting.path:  # it may be built only once, and that was earlier
            is_new = not any(
                each.site is adopted.site for each in t.history.between(Adopted, 0, setting.time)
            )
        layers = filter(t.is_fresh, structure.below(adopted.child) if is_new else ())
        if any(training.is_filtered(held) or not t.on(Trainable, each) for each in layers):
            yield adopted, adopted.child, "added"
    for thaw, module in t.history.targets(Trainable) if training.is_filtered(held) else ():
        if thaw.value and since(thaw, module) and t.freeze(module, setting):
            yield thaw, module, "unfrozen"


def _left_out(t: Training, backward: BackwardPass) -> Iterator[Fault]:
    consumers = t.consumers(backward)
    used = [
        node.source for node in graph.predictions(backward.loss) if node.source and node.effect != "given"
    ]
    attached = t.sources(backward.loss)
    idle = [each for each in consumers if not any(t.holds(each, source) for source in attached)]
    in_containers = {
        module for mark in t.history.every(Stored) for module in structure.modules_in(mark.value)
    }
    # Where only an input is optimized, as in style transfer, the network is meant to stay as it is.
    trains_layers = any(each.parameters or not each.tensors for one in consumers for each in t.settings(one))
    for module in dict.fromkeys(used) if consumers else ():
        if module not in attached or t.held(module, t.optimizers) or t.may_be_frozen(module):
            continue
        if not t.is_in_sight(module) or t.near(GradRead, module):
            continue
        if _is_probed(t, module, backward, trains_nothing=len(idle) == len(consumers)):
            continue
        made = t.settings((idle or consumers)[0])[0]
        copies = [each for each in t.on(Copied, module) if t.held(each.original, idle) >= Holds.SOME]
        if copies:
            way = (made.site, "the optimizer holds the original"), (backward.site, backward.says)
            yield fault("GL303", "copy", copies[0].site, SOMETIMES, *way)
        elif (
            len(idle) == len(consumers)
            and not t.reads_tensor_gradients
            and (t.is_fresh(module) or not graph.boundary(backward.loss))
        ):
            yield fault(
                "GL302",
                "wrong",
                made.site,
                SOMETIMES,
                (backward.site, backward.says),
                what=_outermost(t, module)[0],
            )
        elif (
            trains_layers
            and t.is_fresh(module)
            and in_containers.isdisjoint(t.above(module))
            and _is_kept(t, module, backward)
        ):
            name, place = _outermost(t, module)
            yield fault(
                "GL302",
                "missing",
                made.site,
                SOMETIMES,
                (place.site, "made here"),
                (backward.site, backward.says),
                what=name,
            )


def _is_probed(t: Training, module: Obj, backward: BackwardPass, trains_nothing: bool) -> bool:
    """Whether the pass goes through the module only for the gradient of an input or an activation."""
    reads = [each for each in t.history.between(GradRead, backward.time, float("inf")) if each.result]
    attached = t.attached(backward.loss)
    if not (any(each.node in (None, *attached) for each in reads) or t.has_word(*GRADIENT_HOOKS)):
        return False
    if trains_nothing:  # then another pass must serve the optimizer
        return any(t.held(each, t.optimizers) for other in t.passes for each in t.sources(other.loss))
    step = next(iter(t.history.between(Stepped, backward.time, float("inf"))), backward)
    zeroes = t.history.between(Zeroed, backward.time, step.time)
    return any(each.subject in t.above(module) for each in zeroes)


def _is_kept(t: Training, module: Obj, backward: BackwardPass) -> bool:
    """What is made anew at each step, or a parameter that nothing registers, has a rule of its own."""
    this = t.history.round_of(backward.time)
    is_converted = any(
        module in t.sources(getattr(mark.value, "node", None)) for mark in t.history.every(Stored)
    )
    is_made_anew = (this and module.born in this) or any(
        t.is_made_for(c, module) for c in t.on(Called, module)
    )
    return not (is_made_anew or is_converted)


def _outermost(t: Training, module: Obj) -> tuple[str, Obj]:
    found = [each for each in t.above(module) if each.is_module and not t.held(each, t.optimizers)]
    largest = found[-1] if found else module
    return t.name(largest), largest


def _lost_groups(t: Training) -> Iterator[Fault]:
    settings = t.history.every(Optimizes)
    given = {group: setting for setting in settings for group in setting.groups}
    lists = {group.cells.get(optimizers.PARAMS) for group in given}
    marks = t.history.every(Grouped)
    for mark in marks:
        listed = mark.group.cells.get(optimizers.PARAMS, NONE)
        if mark.group in given or listed in lists:
            continue
        beside = [
            given[each.group]
            for each in marks
            if each.call_began == mark.call_began and each.group in given and may(each, mark)
        ]
        has_parameters = any(isinstance(each, Param) for each in flattened([listed]))
        if beside and has_parameters and all(each.time > mark.time for each in beside):
            yield fault("GL302", "group", mark.site, SOMETIMES, (beside[0].site, MADE))
