"""What code may do to gradients, told from the library names that it mentions. It errs towards too much."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import reduce

from gradlint.analysis.domain.summary import Does
from gradlint.analysis.libraries import builtins_on_tensors, freezing, kinds
from gradlint.core import facts
from gradlint.syntax import outline

BY_EFFECT = {
    effect: does
    for does, effects in (
        (Does.BACKWARD, "backward backward-and-step differentiate"),
        (Does.STEP, "step"),
        (Does.ZERO, "zero-grad"),
        (Does.CLIP, "clip unscale"),
        (Does.OPTIMIZE, "optimizer add-group"),
        (Does.TRAINER, "trainer fitter"),
        (Does.FIT, "train fit"),
        (Does.FORWARD, "training-step compute-loss loss-hook"),
        (Does.FREEZE, "set-trainable freeze-all toggle"),
        (
            Does.FREEZE | Does.ADAPT,
            "inject adapter-config load-adapter-config load-adapter add-adapter choose-adapter",
        ),
        (Does.CHECKPOINT, "checkpoint enable-checkpointing disable-checkpointing attach-inputs"),
        (
            Does.CUT,
            "detach step-function draw sample rewrap metric to-picture to-text integer-type",
        ),
        (Does.CUT, "inference-call sort extreme"),
        (Does.CUT | Does.GRAD_MODE, "grad-off grad-on grad-set"),
        (Does.CUT | Does.GENERATE, "generate"),
        (Does.CUT | Does.DISTRIBUTE, "gather-tensors"),
        (Does.LOSS | Does.REDUCE, "loss"),
        (Does.REDUCE, "reduce"),
        (Does.BUILD | Does.LAYERS, "module container layer-stack parameter load-model pretrained"),
        (Does.WEIGHTS, "weight state load-weights save resize accessor initialize-weight"),
        (Does.WEIGHTS | Does.PARAMETERS, "parameters"),
        (Does.DEEPSPEED, "deepspeed-plugin initialize zero-init arm-zero-init"),
        (Does.DEEPSPEED | Does.DISTRIBUTE, "gather full-gradient"),
        (Does.DISTRIBUTE, "collective data-parallel shard"),
        (Does.EQUIP, "accelerator scaler training-arguments parse-arguments model-settings prepare wrap"),
        (Does.EQUIP, "accumulate asks-zero3 unwrap-call stateless-module"),
        (Does.EQUIP | Does.LOSS | Does.REDUCE, "loss-module"),
        (Does.EQUIP | Does.CUT, "metric-class pipeline"),
        (Does.RANK, "rank spawn"),
    )
    for effect in effects.split()
}
BY_WORD = {
    "grad": Does.READ_GRAD,
    f"grad{outline.SET}": Does.ZERO,
    f"_grad{outline.SET}": Does.ZERO,
    "retain_grad": Does.READ_GRAD,
    "requires_grad": Does.FREEZE,
    "loss": Does.LOSS | Does.REDUCE,
    "forward": Does.FORWARD,
    "compute_loss_func": Does.FORWARD,
    "zero_optimization": Does.DEEPSPEED,
    "inplace": Does.OVERWRITE,
    "deepspeed": Does.DEEPSPEED,
    outline.RETURNS_A_SUM: Does.SUM,
    outline.OVERWRITES: Does.OVERWRITE,
    outline.COLLECTS: Does.COLLECT,
}
BY_BUILTIN = {"float": Does.CUT, "int": Does.CUT}


def of_words(words: Collection[str]) -> Does:
    """Attributes and keywords, whose owners are not known."""
    does = union(map(_of_word, words))
    if Does.READ_GRAD in does and "zero_" in words:
        does |= Does.ZERO
    if Does.OVERWRITE | Does.WEIGHTS in does and Does.GRAD_MODE not in does:
        does |= Does.WRITE_WEIGHT
    return does


def of_texts(texts: list[str]) -> Does:
    """As in `getattr(p, "grad")`, `outputs["loss"]` and `environ["RANK"]`."""
    return union(_of_text(text) for text in texts)


@facts.cached
def _of_text(text: str) -> Does:
    return Does.RANK if facts.of_attribute(text) == "rank" else BY_WORD.get(text, Does.NOTHING)


def union(summaries: Iterable[Does]) -> Does:
    return Does(reduce(int.__or__, summaries, 0))


@facts.cached
def _of_word(word: str) -> Does:
    if word.endswith(outline.SET_FALSE):
        return (
            Does.FREEZE if freezing.is_meant_to_freeze(word.removesuffix(outline.SET_FALSE)) else Does.NOTHING
        )
    is_in_place = word.endswith("_") and not word.startswith("_")
    does = BY_WORD.get(word, Does.NOTHING) | _by_bare_name().get(word, Does.NOTHING)
    return does | Does.OVERWRITE if is_in_place else does


@facts.cached
def _by_bare_name() -> dict[str, Does]:
    found: dict[str, Does] = {}
    for fact in facts.every():
        if does := BY_EFFECT.get(fact.effect, Does.NOTHING) & ~Does.TRAINER:
            ends = (name.replace("*", "").split(".")[-2:] for name in fact.calls)
            called = (last for owner, last in ends if last.islower() and ("_" in last or not owner.islower()))
            called = (name for name in called if not name.startswith("from_"))  # these are called on a class
            attributes = [] if fact.calls and Does.RANK not in does else fact.attributes
            for name in (*fact.methods, *fact.operations, *attributes, *called):
                found[name] = found.get(name, Does.NOTHING) | does
    return found


@facts.cached
def of_name(qualified: str, is_discarded: bool) -> Does:
    """Something of a library's, by its qualified name."""
    if qualified.startswith("builtins."):
        return BY_BUILTIN.get(qualified.removeprefix("builtins."), Does.NOTHING)
    if qualified.startswith(builtins_on_tensors.NUMERIC_PACKAGES):
        return Does.CUT
    effect = kinds.effect_of(qualified)
    if is_discarded and effect == "grad-off":
        return Does.IDLE_MANAGER
    return (
        _of_word(qualified.rpartition(".")[2])
        if effect == "operation"
        else BY_EFFECT.get(effect, Does.NOTHING)
    )


def of_method_name(name: str) -> Does:
    """What torch or a framework does around a method of this name."""
    return (
        Does.BACKWARD
        if name in facts.words("backward", "training-step", "compute-loss", "loss-hook")
        else Does.NOTHING
    )
