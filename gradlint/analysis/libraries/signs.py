"""What code may do to gradients, told from the library names that it mentions. It errs towards too much."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import reduce

from gradlint.analysis.domain.summary import Does, with_bits
from gradlint.analysis.libraries import builtins_on_tensors, freezing
from gradlint.core import facts
from gradlint.core.facts import Fact
from gradlint.syntax import outline

BUILDS_ANYTHING = Does.EQUIP | Does.BUILD | Does.FREEZE | Does.FORWARD  # a class that a file names
# A kind that is not listed does what its effect does.
BY_MEANING = {
    meaning: does
    for does, meanings in (
        (Does.BACKWARD, "backward differentiate"),
        (Does.STEP, "step"),
        (Does.ZERO, "zero-grad"),
        (Does.CLIP, "clip"),
        (Does.OPTIMIZE, "optimizer"),
        (Does.TRAINER, "trainer"),
        (Does.FIT, "train fit"),
        (Does.FORWARD, "training-step compute-loss loss-hook"),
        (Does.FREEZE, "freeze"),
        (Does.FREEZE | Does.ADAPT, "adapter"),
        (Does.FREEZE | Does.ADAPT | Does.LOAD_ADAPTER, "load-adapter"),
        (Does.CHECKPOINT, "checkpoint"),
        (Does.CUT, "sever metric inference-call sample detach step-function draw sort extreme integer-type"),
        (Does.CUT | Does.GRAD_MODE, "grad-off grad-on"),
        (Does.CUT | Does.GENERATE, "generate"),
        (Does.LOSS | Does.REDUCE, "loss"),
        (Does.REDUCE, "reduce"),
        (Does.BUILD | Does.LAYERS, "module"),
        (Does.WEIGHTS, "weights weight save"),
        (Does.WEIGHTS | Does.PARAMETERS, "parameters parameter-groups"),
        (Does.WEIGHTS | Does.PARAMETERS | Does.OPTIMIZE, "optimizer-factory"),
        (Does.DEEPSPEED, "deepspeed"),
        (Does.DEEPSPEED | Does.DISTRIBUTE, "gather full-gradient"),
        (Does.DISTRIBUTE, "collective parallel"),
        (Does.EQUIP, "setup wrap asks-zero3 stateless-module engine"),
        (Does.EQUIP | Does.LOSS | Does.REDUCE, "loss-module"),
        (Does.EQUIP | Does.CUT, "metric-class pipeline"),
        (Does.EQUIP, "configuration"),
        (BUILDS_ANYTHING | Does.TRAINER, "instantiate"),
        (BUILDS_ANYTHING | Does.FRAMEWORK, "lightning-cli"),
        (Does.RANK, "rank"),
        (Does.MODE, "set-mode"),
        (Does.NOTHING, "set-master"),
    )
    for meaning in meanings.split()
}
BY_TRAIT = {  # these come first
    "gathers-tensors": Does.CUT | Does.DISTRIBUTE,
    "any-value": Does.NOTHING,
    "trains": Does.BACKWARD | Does.STEP,
}
SELDOM_MEANT = ("data", "item", "numpy", "tolist", "sample", "normal")  # as a way to stop a gradient
BY_WORD = {
    **dict.fromkeys(SELDOM_MEANT, Does.LEAVE),
    "grad": Does.READ_GRAD,
    f"grad{outline.SET}": Does.ZERO,
    f"_grad{outline.SET}": Does.ZERO,
    "retain_grad": Does.READ_GRAD,
    "requires_grad": Does.FREEZE,
    f"requires_grad{outline.SET}": Does.FREEZE,
    "loss": Does.LOSS | Does.REDUCE,
    "forward": Does.FORWARD,
    "compute_loss_func": Does.FORWARD,
    "zero_optimization": Does.DEEPSPEED,
    "inplace": Does.OVERWRITE,
    "deepspeed": Does.DEEPSPEED,
    outline.RETURNS_A_SUM: Does.SUM,
    outline.OVERWRITES: Does.OVERWRITE,
    outline.RETURNS_A_CONTAINER: Does.RETURN_CONTAINER,
    outline.COLLECTS: Does.COLLECT,
    outline.TAKES_OBJECTS: Does.GIVEN_OBJECTS,
}
UNRECORDED = frozenset({"data", "init"})  # autograd does not see a write through `.data` or `nn.init`
BY_STANDARD_NAME = {
    **dict.fromkeys(("builtins.float", "builtins.int"), Does.CUT),
    **dict.fromkeys(("builtins.eval", "builtins.globals", "importlib.import_module"), Does.EQUIP),
}


def of_words(words: Collection[str]) -> Does:
    """Attributes and keywords, whose owners are not known."""
    does = union(map(_of_word, words))
    if Does.READ_GRAD in does and "zero_" in words:
        does |= Does.ZERO
    if Does.OVERWRITE in does and Does.WEIGHTS in does and Does.GRAD_MODE not in does:
        takes_a_weight = not facts.words("weight", "parameters").isdisjoint(words)  # to save them is not to
        does |= Does.WRITE_WEIGHT if takes_a_weight and UNRECORDED.isdisjoint(words) else Does.NOTHING
    return does


def of_texts(texts: list[str]) -> Does:
    """As in `getattr(p, "grad")`, `outputs["loss"]` and `environ["RANK"]`."""
    return union(map(_of_text, texts))


@facts.cached
def _of_text(text: str) -> Does:
    return Does.RANK if facts.of_attribute(text) == "rank" else BY_WORD.get(text, Does.NOTHING)


def union(summaries: Iterable[Does]) -> Does:
    return with_bits(reduce(int.__or__, set(summaries), 0))


@facts.cached
def _of_word(word: str) -> Does:
    if word.endswith(outline.SET_FALSE) or (word.endswith(f"grad{outline.SET}") and word not in BY_WORD):
        return Does.FREEZE if freezing.is_meant_to_freeze(word.partition(" ")[0]) else Does.NOTHING
    is_in_place = word.endswith("_") and not word.startswith("_")
    does = BY_WORD.get(word, Does.NOTHING) | _by_bare_name().get(word, Does.NOTHING)
    return does | Does.OVERWRITE if is_in_place else does


def _of_fact(fact: Fact) -> Does:
    usual = BY_MEANING.get(fact.kind, BY_MEANING.get(fact.effect, Does.NOTHING))
    return next((BY_TRAIT[trait] for trait in fact.traits if trait in BY_TRAIT), usual)


@facts.cached
def _by_bare_name() -> dict[str, Does]:
    found: dict[str, Does] = {}
    for fact in facts.every():
        if does := _of_fact(fact) & ~Does.TRAINER:
            calls = fact.calls if fact in facts.claimed() else ()
            ends = (name.replace("*", "").split(".")[-2:] for name in calls)
            called = (last for owner, last in ends if last.islower() and ("_" in last or not owner.islower()))
            called = (name for name in called if not name.startswith("from_"))  # these are called on a class
            attributes = [] if fact.calls and Does.RANK not in does else fact.attributes
            for name in (*fact.methods, *fact.operations, *attributes, *called):
                found[name] = found.get(name, Does.NOTHING) | does
    return found


@facts.cached
def of_name(qualified: str, is_discarded: bool) -> Does:
    """Something of a library's, by its qualified name."""
    if qualified.startswith(("builtins.", "importlib.")):
        return BY_STANDARD_NAME.get(qualified, Does.NOTHING)
    if builtins_on_tensors.helper(qualified) == "numeric":
        return Does.CUT
    if (
        builtins_on_tensors.helper(qualified) == "read-config" and qualified != "json.load"
    ):  # most JSON is data
        return Does.EQUIP
    if not (fact := facts.for_call(qualified)):
        return Does.NOTHING
    if is_discarded and fact.effect == "grad-off":
        return Does.IDLE_MANAGER
    return _of_word(qualified.rpartition(".")[2]) if fact.meaning == "operation" else _of_fact(fact)


def of_method_name(name: str) -> Does:
    """What torch or a framework does around a method of this name."""
    hooks = facts.words("backward", "training-step", "compute-loss", "loss-hook", without="steps")
    return Does.BACKWARD if name in hooks else Does.NOTHING
