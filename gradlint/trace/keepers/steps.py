"""What an optimizer's step applies, whether it has its gradients plain, scaled or in shards."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from gradlint.trace.hooks import internals, scalers
from gradlint.trace.records.ledger import OptimizerRecord, grad_of, parameters_of
from gradlint.trace.run import OptimizerStep, Run


def describe_step(
    run: Run, optimizer: Optimizer, record: OptimizerRecord, given: Any, around: Any, is_done: bool
) -> OptimizerStep:
    """A scaler may be `given` to the step, or be `around` it. `is_done` says that the step has been taken."""
    parameters = parameters_of(optimizer)
    gradients = list(map(grad_of, parameters))
    overflow, checks_itself = getattr(optimizer, "found_inf", None), internals.loss_scale(given) is not None
    if run.arrivals.are_watched and record.is_managed:
        own = dict(zip(map(run.ledger.entry, parameters), gradients, strict=True))
        arrived = [run.arrivals.take(each) if each.is_managed else own.get(each) for each in record.entries]
        shards, gradients = (
            gradients,
            arrived if record.pending or not record.steps else [None] * len(arrived),
        )
        fed = [each is not None for each in gradients]
        scale = internals.loss_scale(around) if around else run.arrivals.scale
    else:
        pairs = zip(parameters, gradients, strict=True)
        shards, fed = [], [gradient is not None and parameter.requires_grad for parameter, gradient in pairs]
        scale = scalers.scale_on(given, optimizer) if given else getattr(optimizer, "grad_scale", None)
        scale = None if is_done else scale  # the step takes it off in place
    return OptimizerStep(
        optimizer,
        record,
        parameters,
        record.entries,
        gradients,
        shards,
        fed,
        [],
        scale,
        overflow,
        checks_itself,
        is_done and run.has_compiled_steps,
    )
