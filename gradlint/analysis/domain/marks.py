"""The vocabulary of a history. A mark's target, where it has one, is the module that it happened to."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from gradlint.analysis.domain.names import Entry, Selection
from gradlint.analysis.domain.paths import ANYWHERE, Path
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Cut, Generated, Map, Mark, Node, Obj, Param, Value, record
from gradlint.core.events import Certainty, Site, Step
from gradlint.sources.launch import Zero

# Modules


@record
class Constructed(Mark):
    """The `__init__` of one of the project's modules has ended."""


@record
class Stored(Mark):
    """Something that a module does not register becomes its attribute."""

    name: str
    value: Value
    may_be_a_module: bool = False  # the value is one of several, and another would be registered


@record
class TriedOut(Mark):
    """A method of a new module is run on trial, to see what it does with the tensor of this name."""

    name: str
    outputs: tuple[Node, ...]
    is_left_alone: bool  # it is not replaced, returned or optimized, and no gradient is taken


@record
class Adopted(Mark):
    """A submodule is added."""

    child: Obj
    is_lazy: bool  # by a `forward`
    replaces: Value | None = None  # what its attribute held before


@record
class Reshaped(Mark):
    """The module may have got a part under a name that is not known."""


@record
class Called(Mark):
    """A module whose `forward` is out of sight is called."""

    does = Does.LAYERS
    node: Node
    forward_began: int | None  # when the innermost `forward` around the call did


@record
class Hooked(Mark):
    """A forward hook is put on the module, or on a part of it."""

    part: Obj
    hook: Value
    takes_keywords: bool


@record
class Mode(Mark):
    """`train` or `eval` is called."""

    evaluates: bool = False
    callers: tuple[Site, ...] = ()  # the calls that are open, the outermost first


class By(Enum):
    """Who set `requires_grad`."""

    USER = "user"
    INJECTION = "injection"  # which also adds adapters that train
    ADAPTER_LOAD = "adapter-load"
    LIBRARY = "library"


@record
class Trainable(Mark):
    """`requires_grad` is set, on all of a module's parameters or on some."""

    does = Does.FREEZE
    value: bool | None  # None where it is not known which way
    whole: bool
    by: By = By.USER
    cause: Site | None = None  # the saved configuration that asks for it
    named: tuple[str, ...] = ()  # it is only for parameters with these words in their names
    selection: Selection | None = None  # which those are, where the model's names are known
    when: Path = ANYWHERE  # where it is set to a setting's value: what makes that true


@record
class Filtered(Mark):
    """`requires_grad` is set on the parameters that tests of names pick, which may be none."""

    selection: Selection
    value: bool | None


@record
class Exposed(Mark):
    """Code out of sight is given the module or optimizer."""


@record
class HandedOver(Exposed):
    """The same, where it is known what that code does: it is a framework, or has a summary."""

    may_do: Does = ANYTHING


@record
class Unresolved(Mark):
    """A method is called on an object whose class is not known, and may be one of the project's."""

    name: str


@record
class Skipped(Mark):
    """A call into the project is not followed, and may do what its summary says."""

    may_do: Does


@record
class Listed(Mark):
    """The module's parameters are asked for."""


@record
class Loaded(Mark):
    """The module gets weights that were trained elsewhere."""

    is_exact: bool = False  # all of them, from a model just like it, as when a run is resumed
    may_fail: bool = False


@record
class Copied(Mark):
    original: Obj


@record
class Replaced(Mark):
    """Some of the module's parameters are now other objects."""

    by: str  # "assignment", "resize", "adapter" or "sharding"
    donor: Obj | None = None  # the module whose weight is assigned
    certainty: Certainty | None = Certainty.SOMETIMES  # None for a resize that keeps every parameter


@record
class Superseded(Mark):
    """The variable or attribute that held the target now holds an object that shares no weight with it."""

    heir: Obj


@record
class Written(Mark):
    """A parameter's values are changed in place."""

    is_random: bool  # it is only initialized
    is_recorded: bool  # with grad mode on, and not through `.data`
    read_only: Site | None  # the gather that will drop the change
    is_member: bool = False  # of `parameters()`, so it is no buffer


@record
class Futile(Mark):
    """A statement that looks like a freeze or a cut, and does nothing."""

    how: str
    name: str = ""
    sets: bool | None = False  # what a freeze would make of `requires_grad`; None where that is not known


@record
class BadHook(Mark):
    """A method that torch or a framework calls, or is thought to, does not keep its contract."""

    how: str
    words: tuple[tuple[str, str], ...] = ()
    is_sure: bool = True


# Tensors


@record
class Differentiation(Mark):
    does = Does.BACKWARD
    loss: Node | None
    says: str
    retains: bool = False
    off: Cut | None = None  # grad mode at the time


@record
class BackwardPass(Differentiation):
    by: str = "tensor"  # or "engine", "accelerate" or "framework"
    engine: Obj | None = None  # what is given the loss, where that is not known to be DeepSpeed's
    is_partial: bool = False  # it goes only as far as some named tensors
    is_of_a_scalar: bool = True  # else it is given the gradient to start from
    is_tried: bool = False  # it runs inside a `try`


@record
class GradCall(Differentiation):
    """`torch.autograd.grad`."""


@record
class Returned(Differentiation):
    """What a function returns to a caller out of sight, who may back-propagate it."""

    is_loss: bool = False
    is_hook: bool = False  # `forward`, or a method with the name of a framework's hook


@record
class SumReturned(Mark):
    """A function returns a scalar that may be a sum. It may be a loss, even if its way is later lost."""

    node: Node
    function: str


@record
class Forwarded(Mark):
    """The module's own `forward` has ended. It began with gradients on, and may cut a graph."""

    outputs: tuple[Node, ...]
    began: int


@record
class SumLeft(Mark):
    """One term is returned or back-propagated, and the variable that holds its sum is only logged."""

    total: Node
    term: Node
    name: str


@record
class Altered(Mark):
    """A tensor's place in the graph is changed in place, which other names for it share."""

    node: Node
    how: str  # "retain", "leaf", "detach", "write", or "values" where `.data` is assigned
    off: Cut | None = None
    result: Node | None = None


@record
class Accumulated(Mark):
    """A sum is added to, as it was at the same place before."""

    node: Node


@record
class Carried(Accumulated):
    """A sum is added to that an object has kept since before the unit's call."""


@record
class Appended(Mark):
    """A scalar that may have a graph is put in a list."""

    node: Node
    list_born: int


@record
class Scored(Mark):
    """A distribution gives the log-probability of a value."""

    distribution: Node | None


@record
class Assessed(Mark):
    """With gradients off, a loss is computed, or two tensors are compared for equality."""

    sides: tuple[Node, ...]


@record
class ShiftedLabels(Mark):
    """A model that shifts its labels is given ones that start a place after its inputs."""

    window: Site


@record
class GradRead(Mark):
    """`.grad` of the target's parameter, or of a tensor, is used."""

    node: Node | None = None
    result: Obj | None = None
    is_shown: bool = False  # it is only printed, or cleared
    is_measured: bool = False  # only its norm is taken
    is_constant: bool = False  # of a tensor that is known to have no graph
    is_named: bool = False  # of one weight, not of any member of `parameters()`
    taken: int | None = None  # when `.grad` was looked up, which may be long before this use


@record
class Asserted(Mark):
    """The program makes a test, and raises if it fails."""


# Optimizers


@record
class Optimizes(Mark):
    does = Does.OPTIMIZE
    optimizer: Obj
    parameters: tuple[Param, ...]
    tensors: tuple[Node, ...]
    groups: tuple[Map, ...]
    is_open: bool  # it is given more than this
    has_no_rate: bool = False  # it is zero for all of them


@record
class Grouped(Mark):
    """A dict that looks like an optimizer's parameter group gets its `"params"`."""

    group: Map
    call_began: int


@record
class Spent(Mark):
    """An iterator over parameters is read for a second time."""

    made: Site
    first: Mark


@record
class Action(Mark):
    """What is done to gradients between one backward and the next."""

    does = Does.CLIP


@record
class Stepped(Action):
    does = Does.STEP
    optimizer: Obj
    by_scaler: bool = False  # or by anything else that is given the optimizer
    scaler: Obj | None = None  # where it is one, by its class or its use


@record
class Scheduled(Mark):
    """A scheduler, which is the target, is made."""

    optimizer: Obj
    lengths: tuple[tuple[Value, ...], ...]  # the factors of how long it lasts, or of each milestone
    counts_batches: bool  # it is told how many an epoch has


@record
class SchedulerStepped(Mark):
    is_told_the_epoch: bool


@record
class Evaluated(Mark):
    """An optimizer that needs a closure has called it, and is about to step."""

    optimizer: Obj
    began: int
    result: Value | None  # None if it was given no closure
    repeats: bool  # it may call it again within the step


@record
class Zeroed(Action):
    does = Does.ZERO
    subject: Obj | None  # an optimizer or a module; None where single gradients are set by hand
    says: str = "the gradients are cleared here"
    is_selective: bool = False  # only the parameters whose names pass a test
    keeps_tensors: bool = False  # they may be zeros now, and not None

    @property
    def is_by_hand(self) -> bool:
        return self.subject is None


@record
class Clipped(Action):
    modules: tuple[Obj, ...]
    is_plain: bool  # by torch's own function, which knows nothing of scalers and shards
    is_elementwise: bool
    limit: Value | None = None


@record
class Scaled(Action):
    """A framework's backward has scaled the loss."""


@record
class Divided(Mark):
    """A framework's backward has divided the loss by the number of passes that it accumulates."""

    divisor: tuple[Value, ...]


@record
class LossScaled(Mark):
    """The program gives a loss to a scaler."""

    loss: Node | None
    scaler: Obj


@record
class Unscaled(Action):
    pass


@record
class ScaleUpdated(Mark):
    pass


@record
class Accumulates(Mark):
    """An `accelerator.accumulate` block begins."""

    models: tuple[Obj, ...]
    owner: Obj | None  # where its class is not known: it is an accelerator if it is given the loss
    batches: Value | None  # for each step


# Adapters


@record
class Injected(Mark):
    does = Does.ADAPT
    heads: tuple[tuple[str, Site], ...]  # new layers that the injection freezes
    config: Site | None
    saves_more: bool  # its configuration may keep other modules trainable
    paths: tuple[str, ...]  # of the modules in the source that get adapters


@record
class LoadedFrozen(Mark):
    """An adapter is loaded, and the call does not say whether it is to train."""

    folder: tuple[Value, ...]  # and what its name is put together from


@record
class AdapterConfigured(Mark):
    """The configuration of a new adapter is made, and does not say that it is for inference."""


@record
class AdapterAdded(Mark):
    """An adapter is added, and not made active."""

    name: object


@record
class AdapterChosen(Mark):
    only: str | None = None  # the one adapter that it leaves trainable


@record
class Checkpointed(Mark):
    """Reentrant checkpointing is switched on."""

    feeds_text: bool  # it also makes the token embeddings' output require grad
    why: tuple[Step, ...]


@record
class CheckpointedByDefault(Mark):
    """Checkpointing is switched on, of the kind that the release chooses. No pin says that it is old."""

    feeds_text: bool  # in an old one


@record
class Dated(Mark):
    """A call that only the releases which are reentrant by default accept."""


@record
class NotReentrant(Mark):
    """Checkpointing is switched off, or set to what may be the other kind."""


@record
class InputsAttached(Mark):
    """A hook may make the target's output require grad."""


# Distributed training


@record
class Wrapped(Mark):
    """The module is put in a wrapper."""

    kind: str = ""  # "adapter", "ddp", "accelerate" or "fsdp", where it matters
    finds_unused: bool = True
    keeps_parameters: bool = True


@record
class Unwrapped(Mark):
    pass


@record
class Entered(Mark):
    """A method of a wrapped module is called from outside it."""


@record
class WrapperCalled(Mark):
    pass


@record
class Collective(Mark):
    """A call that every rank must make."""

    name: str
    is_on_weights: bool = False  # or on their gradients


@record
class MasterWritten(Mark):
    """DeepSpeed's own full-precision copy of a weight is set."""


@record
class Setup(Mark):
    """On arguments or an accelerator: it turns DeepSpeed on. On the world: `from_pretrained` partitions."""

    zero: Zero
    certainty: Certainty


@record
class Partitioned(Mark):
    setup: Setup


@record
class Engine(Mark):
    """The module is in a DeepSpeed engine, whose hooks gather each submodule around its call."""

    setup: Setup


@record
class Revived(Mark):
    """A generated value was changed in place, so other names for it may have a graph after all."""

    cuts: tuple[Generated, ...]


@record
class DeadLoss(Mark):
    """A back-propagated loss, or one term of it, has no graph because of the `generate` at `site`."""

    whole: bool
    certainty: Certainty
    way: tuple[Step, ...]


@record
class GradUse(Mark):
    """A parameter's `.grad` is used."""

    source: Site  # where the parameter was taken from its module
    read: Site  # where `.grad` stands
    in_loop: bool  # it stands for any member of `parameters()`
    bears_none: bool  # the code tests for None first, or only shows the value
    trainable: bool  # the code tests `requires_grad` first, or nothing can have frozen it
    freeze: Site | None
    freeze_certainty: Certainty
    cleared_by: tuple[Step, ...]  # DeepSpeed's backward, and what turns DeepSpeed on
    cleared_certainty: Certainty
    is_selected: bool  # another test has picked the parameter
    is_misguarded: bool  # the parameter itself is tested for None


@record
class WeightUse(Mark):
    """A weight that ZeRO-3 holds partitioned, or may hold, is used outside a gather."""

    how: str  # "size", "compute", "call", "save", "load", "copy" or "merge"
    subject: object  # the same for uses that one gather would mend
    certainty: Certainty
    why: tuple[Step, ...]
    can_gather: bool = False  # it is the parameter itself, and every rank gets here


@dataclass(frozen=True)
class Target:
    """A submodule that an adapter's configuration selects."""

    site: Site
    pattern: str
    path: str
    bypassed_by: Site | None  # where the parent that never calls it is built
    layer: Obj | None  # unless it is inside a library's model


@dataclass(frozen=True)
class StrayTarget:
    """A name in an adapter's configuration that no module has."""

    site: Site
    pattern: str
    role: str  # "targets" or "saved"
    taken: tuple[Entry, ...]  # the modules that the list's other names select
    others: tuple[Entry, ...]
    is_fatal: bool  # no other target selects anything
    is_default: bool  # of a setting, as the model or the list may be


@record
class Injection(Mark):
    targets: tuple[Target, ...]
    strays: tuple[StrayTarget, ...]


@record
class FieldRead(Mark):
    """A field of a model's output is read by its name."""

    node: Node
    name: str
