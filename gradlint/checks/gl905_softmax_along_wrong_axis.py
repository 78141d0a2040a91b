"""GL905: the softmax in front of a loss runs over the batch, or over a single class."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks.faults import SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries import loss_inputs, written
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL905")
def softmax_along_wrong_axis(t: Training) -> Iterator[Fault]:
    for loss, given in t.once(loss_inputs.losses):
        way = loss.site, loss_inputs.USED
        normalises = loss_inputs.has(loss, "takes-logits") and loss_inputs.has(loss, "takes-classes")
        if normalises and written.has_one_output(given) and given.source:
            yield fault(
                "one", loss.site, SOMETIMES, (given.source.site, "the layer with one output is made here")
            )
        softmax = loss_inputs.behind(given, (*loss_inputs.CASTS, "log", "squeeze"))
        if written.operation(softmax) not in ("softmax", "logsoftmax") or softmax.cut or not softmax.inputs:
            continue
        scores, axis = softmax.inputs[0], written.axis(softmax)
        if written.has_one_output(scores) and axis == -1:
            yield fault("one", softmax.place, SOMETIMES, way)
        elif written.has_one_output(scores) and axis == 1:  # or it runs over a sequence of scores
            is_sure = softmax is given and loss_inputs.has(loss, "takes-classes")
            yield fault("one", softmax.place, SOMETIMES if is_sure else UNSETTLED, way)
        elif written.is_linear(scores) and axis == 0:  # or the layer is given one sample
            yield fault("batch", softmax.place, UNSETTLED, way)
