"""A function's summary: the kinds of thing that it, or anything that it calls, may do to gradients.

It comes from the library names in the function's outline, so libcst need not parse a function that never
runs. Summaries choose the units that run, and stand in for calls that bear on nothing or are over budget.
"""

from __future__ import annotations

from enum import IntFlag, auto
from functools import cache


class Does(IntFlag):
    NOTHING = 0
    BACKWARD = auto()
    STEP = auto()
    ZERO = auto()
    CLIP = auto()  # or unscale
    OPTIMIZE = auto()  # it makes an optimizer
    TRAINER = auto()  # it names the class of a framework that owns the training loop
    FIT = auto()  # it calls a method with the name of one that starts such a loop
    FRAMEWORK = TRAINER | FIT
    FORWARD = auto()  # it has code that a framework may call for the loss
    READ_GRAD = auto()
    FREEZE = auto()  # it sets `requires_grad`, either way
    ADAPT = auto()
    LOAD_ADAPTER = auto()
    CHECKPOINT = auto()
    CUT = auto()
    LEAVE = auto()  # it has a cut that is seldom meant as one, such as `item` or `sample`
    GRAD_MODE = auto()
    IDLE_MANAGER = auto()  # it makes a manager of grad mode in a statement of its own
    GENERATE = auto()
    LOSS = auto()  # it calls a loss function, or takes the loss of a model
    REDUCE = auto()  # it makes a scalar of a tensor
    SUM = auto()  # it may return one
    OVERWRITE = auto()
    BUILD = auto()  # it makes layers
    LAYERS = auto()  # it makes them, or uses attributes that hold them
    COLLECT = auto()  # it uses an attribute that may hold a list or a dict
    GIVEN_OBJECTS = auto()  # it is declared to take a list of them
    RETURN_CONTAINER = auto()  # or something else that a module would not register
    WEIGHTS = auto()  # it takes a module's
    WRITE_WEIGHT = auto()  # it has code that may overwrite one, where autograd would see it
    PARAMETERS = auto()  # it goes over them
    EQUIP = auto()  # it makes another object that the facts describe, such as a scaler
    DEEPSPEED = auto()
    DISTRIBUTE = auto()  # it wraps a model, or calls a collective
    RANK = auto()  # it asks which one it is on
    SPARE = auto()  # it builds a layer that its class never reads
    MODE = auto()  # it calls `train` or `eval`
    UNKNOWN = auto()  # it uses a name that neither the project nor the facts explain

    def __repr__(self) -> str:
        return f"Does({self:d})"

    # As `IntFlag`'s own, which take five times as long.

    def __or__(self, other: int) -> Does:
        return with_bits(int.__or__(self, other))

    def __and__(self, other: int) -> Does:
        return with_bits(int.__and__(self, other))

    def __contains__(self, other: int) -> bool:
        return int.__and__(self, other) == other


with_bits = cache(Does)

ANYTHING = ~Does.NOTHING
TRAINS = Does.BACKWARD | Does.STEP | Does.ZERO | Does.CLIP | Does.OPTIMIZE


SETS_UP = Does.BUILD | Does.FREEZE | Does.OPTIMIZE | Does.CHECKPOINT | Does.EQUIP | Does.DEEPSPEED
# These come to nothing in code that has no tensor.
ON_TENSORS = (
    Does.RETURN_CONTAINER
    | Does.CUT
    | Does.LOSS
    | Does.REDUCE
    | Does.SUM
    | Does.OVERWRITE
    | Does.COLLECT
    | Does.GIVEN_OBJECTS
    | Does.FORWARD
    | Does.FIT
    | Does.RANK
    | Does.MODE
)


def may_train(does: Does) -> bool:
    return Does.BACKWARD in does or Does.FRAMEWORK in does
