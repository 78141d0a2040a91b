"""Hand-built traces."""

import math

from gradlint.core.finding import KERNEL, Finding, Related, Severity, Span, Verdict
from gradlint.core.observation import LossTerm, ParameterState, Status, Trace

HOSTILE = '<img src=x onerror="hacked=1">$x^2$ \\(y\\)'
GRADIENTS = {Status.FROZEN: None, Status.UNREACHED: None, Status.ZERO: 0.0, Status.NON_FINITE: math.nan}


def parameter(name, status=Status.LEARNING, gradient=0.01, size=4096):
    gradient = GRADIENTS.get(status, gradient)
    return ParameterState(name, status is not Status.FROZEN, gradient is not None, status, size, gradient)


def blocks(count, unreached=()):
    """Eight tensors a block, with gradients that grow towards the last."""
    names = [
        f"blocks.{block}.{module}.{kind}"
        for block in range(count)
        for module in ("attn.qkv", "attn.out", "mlp.up", "mlp.down")
        for kind in ("weight", "bias")
    ]
    return [
        parameter(
            name,
            Status.UNREACHED if name.startswith(unreached) else Status.LEARNING,
            10 ** (5 * position / len(names) - 6),
        )
        for position, name in enumerate(names)
    ]


def lora(count, adapted=None):
    """The names that peft gives a Llama, with adapters in some layers or in all."""
    names = ["model.embed_tokens"]
    for layer in range(count):
        is_adapted = adapted is None or layer in adapted
        adapter = [".base_layer", ".lora_A.default", ".lora_B.default"] if is_adapted else [""]
        modules = [f"self_attn.{name}_proj{part}" for name in "qv" for part in adapter]
        names += [f"model.layers.{layer}.{name}" for name in (*modules, "self_attn.o_proj", "mlp.up_proj")]
    return [
        parameter(f"base_model.model.{name}.weight", Status.LEARNING if "lora" in name else Status.FROZEN)
        for name in (*names, "lm_head")
    ]


def line(row, text):
    return Span.of_line(KERNEL, 2, row, text)


def troubled(name="gate"):
    """The findings and trace of a run with every status and a cut term."""
    cut, backward = line(3, f"aux = model.aux(h).detach()  # {name}"), line(7, "loss.backward()")
    parameters = [
        parameter("embed.weight", Status.FROZEN, size=38_000_000),
        *blocks(12, unreached="blocks.7.attn.out"),
        parameter(f"{name}.weight", Status.ZERO),
        parameter(f"{name}.bias", Status.NOT_UPDATED),
        parameter("temperature", Status.NOT_IN_OPTIMIZER, size=1),
        parameter("scale", Status.UNKNOWN, None),
        parameter("head.weight", gradient=0.3),
        parameter("head.bias", Status.NON_FINITE),
    ]
    terms = [
        LossTerm(line(4, "task = F.cross_entropy(logits, y)"), backward, 99),
        LossTerm(line(5, "penalty = aux.pow(2).mean()"), backward, 0, cut),
    ]
    finding = Finding(
        *("GL101", "detached-loss", Severity.ERROR, "`detach()` cuts this term", cut),
        related=(Related(backward, "back-propagated here"),),
        verdict=Verdict.CONFIRMED,
        evidence="the term has no graph",
    )
    return [finding], Trace(parameters=parameters, terms=terms, backward_passes=3, steps=3)
