"""The vocabulary of a history. A mark's target, where it has one, is the module that it happened to."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Cut, Generated, Map, Mark, Node, Obj, Param, Value
from gradlint.core.events import Certainty, Site, Step
from gradlint.sources.launch import Zero

# Modules


@dataclass(frozen=True, eq=False)
class Constructed(Mark):
    """The `__init__` of one of the project's modules has ended."""


@dataclass(frozen=True, eq=False)
class Stored(Mark):
    """Something that a module does not register becomes its attribute."""

    name: str
    value: Value


@dataclass(frozen=True, eq=False)
class Adopted(Mark):
    """A submodule is added."""

    child: Obj


@dataclass(frozen=True, eq=False)
class Called(Mark):
    """A module whose `forward` is out of sight is called."""

    does = Does.LAYERS
    node: Node
    forward_began: int | None  # when the innermost `forward` around the call did


@dataclass(frozen=True, eq=False)
class Hooked(Mark):
    """A forward hook is put on the module, or on a part of it."""

    part: Obj
    hook: Value
    takes_keywords: bool


@dataclass(frozen=True, eq=False)
class Mode(Mark):
    """`train` or `eval` is called."""

    evaluates: bool = False


class By(Enum):
    """Who set `requires_grad`."""

    USER = "user"
    INJECTION = "injection"  # which also adds adapters that train
    ADAPTER_LOAD = "adapter-load"
    LIBRARY = "library"


@dataclass(frozen=True, eq=False)
class Trainable(Mark):
    """`requires_grad` is set, on all of a module's parameters or on some."""

    does = Does.FREEZE
    value: bool | None  # None where it is not known which way
    whole: bool
    by: By = By.USER
    cause: Site | None = None  # the saved configuration that asks for it
    named: tuple[str, ...] = ()  # it is only for parameters with these words in their names


@dataclass(frozen=True, eq=False)
class Exposed(Mark):
    """Code out of sight is given the module or optimizer."""


@dataclass(frozen=True, eq=False)
class HandedOver(Exposed):
    """The same, where it is known what that code does: it is a framework, or has a summary."""

    may_do: Does = ANYTHING


@dataclass(frozen=True, eq=False)
class Unresolved(Mark):
    """A method is called on an object whose class is not known, and may be one of the project's."""

    name: str


@dataclass(frozen=True, eq=False)
class Skipped(Mark):
    """A call into the project is not followed, and may do what its summary says."""

    may_do: Does


@dataclass(frozen=True, eq=False)
class Listed(Mark):
    """The module's parameters are asked for."""


@dataclass(frozen=True, eq=False)
class Loaded(Mark):
    """The module gets weights that were trained elsewhere."""

    is_exact: bool = False  # all of them, from a model just like it, as when a run is resumed
    may_fail: bool = False


@dataclass(frozen=True, eq=False)
class Copied(Mark):
    original: Obj


@dataclass(frozen=True, eq=False)
class Replaced(Mark):
    """Some of the module's parameters are now other objects."""

    by: str  # "assignment", "resize", "adapter" or "sharding"
    donor: Obj | None = None  # the module whose weight is assigned
    certainty: Certainty | None = Certainty.SOMETIMES  # None for a resize that keeps every parameter


@dataclass(frozen=True, eq=False)
class Written(Mark):
    """A parameter's values are changed in place."""

    is_random: bool  # it is only initialized
    is_recorded: bool  # with grad mode on, and not through `.data`
    read_only: Site | None  # the gather that will drop the change
    is_member: bool = False  # of `parameters()`, so it is no buffer


@dataclass(frozen=True, eq=False)
class Futile(Mark):
    """A statement that looks like a freeze or a cut, and does nothing."""

    how: str
    name: str = ""


@dataclass(frozen=True, eq=False)
class BadHook(Mark):
    """A method that torch or a framework calls, or is thought to, does not keep its contract."""

    how: str
    words: tuple[tuple[str, str], ...] = ()
    is_sure: bool = True


# Tensors


@dataclass(frozen=True, eq=False)
class Differentiation(Mark):
    does = Does.BACKWARD
    loss: Node | None
    says: str
    retains: bool = False
    off: Cut | None = None  # grad mode at the time


@dataclass(frozen=True, eq=False)
class BackwardPass(Differentiation):
    by: str = "tensor"  # or "engine", "accelerate" or "framework"
    engine: Obj | None = None  # what is given the loss, where that is not known to be DeepSpeed's
    is_partial: bool = False  # it goes only as far as some named tensors


@dataclass(frozen=True, eq=False)
class GradCall(Differentiation):
    """`torch.autograd.grad`."""


@dataclass(frozen=True, eq=False)
class Returned(Differentiation):
    """What a function returns to a caller out of sight, who may back-propagate it."""

    is_loss: bool = False
    is_hook: bool = False  # `forward`, or a method with the name of a framework's hook


@dataclass(frozen=True, eq=False)
class SumReturned(Mark):
    """A function returns a scalar that may be a sum. It may be a loss, even if its way is later lost."""

    node: Node
    function: str


@dataclass(frozen=True, eq=False)
class Altered(Mark):
    """A tensor's place in the graph is changed in place, which other names for it share."""

    node: Node
    how: str  # "retain", "leaf", "detach" or "write"
    off: Cut | None = None
    result: Node | None = None


@dataclass(frozen=True, eq=False)
class Accumulated(Mark):
    """A sum is added to, as it was at the same place before."""

    node: Node


@dataclass(frozen=True, eq=False)
class Scored(Mark):
    """A distribution gives the log-probability of a value."""

    distribution: Node | None


@dataclass(frozen=True, eq=False)
class GradRead(Mark):
    """`.grad` of the target's parameter, or of a tensor, is used."""

    node: Node | None = None
    result: Obj | None = None
    is_shown: bool = False  # it is only printed, or cleared
    is_constant: bool = False  # of a tensor that is known to have no graph
    is_named: bool = False  # of one weight, not of any member of `parameters()`


@dataclass(frozen=True, eq=False)
class Asserted(Mark):
    """The program makes a test, and raises if it fails."""


# Optimizers


@dataclass(frozen=True, eq=False)
class Optimizes(Mark):
    does = Does.OPTIMIZE
    optimizer: Obj
    parameters: tuple[Param, ...]
    tensors: tuple[Node, ...]
    groups: tuple[Map, ...]
    is_open: bool  # it is given more than this


@dataclass(frozen=True, eq=False)
class Grouped(Mark):
    """A dict that looks like an optimizer's parameter group gets its `"params"`."""

    group: Map
    call_began: int


@dataclass(frozen=True, eq=False)
class Spent(Mark):
    """An iterator over parameters is read for a second time."""

    made: Site
    first: Mark


@dataclass(frozen=True, eq=False)
class Action(Mark):
    """What is done to gradients between one backward and the next."""

    does = Does.CLIP


@dataclass(frozen=True, eq=False)
class Stepped(Action):
    does = Does.STEP
    optimizer: Obj
    by_scaler: bool = False


@dataclass(frozen=True, eq=False)
class Zeroed(Action):
    does = Does.ZERO
    subject: Obj | None  # an optimizer or a module; None where single gradients are set by hand
    says: str = "the gradients are cleared here"
    is_selective: bool = False  # only the parameters whose names pass a test
    keeps_tensors: bool = False  # they may be zeros now, and not None


@dataclass(frozen=True, eq=False)
class Clipped(Action):
    modules: tuple[Obj, ...]
    is_plain: bool  # by torch's own function, which knows nothing of scalers and shards
    is_elementwise: bool


@dataclass(frozen=True, eq=False)
class Scaled(Action):
    """A framework's backward has scaled the loss."""


@dataclass(frozen=True, eq=False)
class Unscaled(Action):
    pass


@dataclass(frozen=True, eq=False)
class Accumulates(Mark):
    """An `accelerator.accumulate` block begins."""


# Adapters


@dataclass(frozen=True, eq=False)
class Injected(Mark):
    heads: tuple[tuple[str, Site], ...]  # new layers that the injection freezes
    config: Site | None
    saves_more: bool  # its configuration may keep other modules trainable
    paths: tuple[str, ...]  # of the modules in the source that get adapters


@dataclass(frozen=True, eq=False)
class AdapterAdded(Mark):
    """An adapter is added, and not made active."""

    name: object


@dataclass(frozen=True, eq=False)
class AdapterChosen(Mark):
    only: str | None = None  # the one adapter that it leaves trainable


@dataclass(frozen=True, eq=False)
class Checkpointed(Mark):
    """Reentrant checkpointing is switched on."""

    feeds_text: bool  # it also makes the token embeddings' output require grad
    why: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class NotReentrant(Mark):
    """Checkpointing is switched off, or set to what may be the other kind."""


@dataclass(frozen=True, eq=False)
class InputsAttached(Mark):
    """A hook may make the target's output require grad."""


# Distributed training


@dataclass(frozen=True, eq=False)
class Wrapped(Mark):
    """The module is put in a wrapper."""

    kind: str = ""  # "adapter", "ddp", "accelerate" or "fsdp", where it matters
    finds_unused: bool = True
    keeps_parameters: bool = True


@dataclass(frozen=True, eq=False)
class Unwrapped(Mark):
    pass


@dataclass(frozen=True, eq=False)
class Entered(Mark):
    """A method of a wrapped module is called from outside it."""


@dataclass(frozen=True, eq=False)
class WrapperCalled(Mark):
    pass


@dataclass(frozen=True, eq=False)
class Collective(Mark):
    """A call that every rank must make."""

    name: str


@dataclass(frozen=True, eq=False)
class MasterWritten(Mark):
    """DeepSpeed's own full-precision copy of a weight is set."""


@dataclass(frozen=True, eq=False)
class Setup(Mark):
    """On arguments or an accelerator: it turns DeepSpeed on. On the world: `from_pretrained` partitions."""

    zero: Zero
    certainty: Certainty


@dataclass(frozen=True, eq=False)
class Partitioned(Mark):
    setup: Setup


@dataclass(frozen=True, eq=False)
class Engine(Mark):
    """The module is in a DeepSpeed engine, whose hooks gather each submodule around its call."""

    setup: Setup


@dataclass(frozen=True, eq=False)
class Revived(Mark):
    """A generated value was changed in place, so other names for it may have a graph after all."""

    cuts: tuple[Generated, ...]


@dataclass(frozen=True, eq=False)
class DeadLoss(Mark):
    """A back-propagated loss, or one term of it, has no graph because of the `generate` at `site`."""

    whole: bool
    certainty: Certainty
    way: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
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


@dataclass(frozen=True, eq=False)
class WeightUse(Mark):
    """A weight that ZeRO-3 holds partitioned, or may hold, is used outside a gather."""

    how: str  # "size", "compute", "call", "save", "load" or "copy"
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


@dataclass(frozen=True, eq=False)
class Injection(Mark):
    targets: tuple[Target, ...]


@dataclass(frozen=True, eq=False)
class FieldRead(Mark):
    """A field of a model's output is read by its name."""

    node: Node
    name: str
