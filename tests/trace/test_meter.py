"""Each way of measuring gives each tensor's largest absolute value."""

import math

import pytest
import torch

from gradlint.trace.records.meter import Meter


def job(count, size, dtypes, device):
    tensors = [torch.randn(2, size + n, device=device).to(dtypes[n % len(dtypes)]) for n in range(count)]
    tensors[0].zero_()
    tensors[1][1, 0], tensors[2][0, -1] = math.nan, -math.inf
    return [None, *tensors]


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("dtypes", [[torch.float32], [torch.bfloat16], [torch.float16, torch.float64]])
@pytest.mark.parametrize(("count", "size"), [(4, 3), (20, 3), (80, 600), (4, 3000)])
def test_readings_are_those_of_the_moment(count, size, dtypes, steps, device):
    meter, expected, readings = Meter(), [], []
    for _ in range(steps):
        for tensors in (job(count, size, dtypes, device), job(count, size, [torch.float32], device)):
            expected.append([None, *(each.abs().max().item() for each in tensors[1:])])
            meter.largest(tensors, readings.append)
            for each in tensors[1:]:
                each.fill_(7)
    meter.flush()
    assert str(readings) == str(expected)  # NaN equals nothing
