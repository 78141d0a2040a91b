"""Packages that know nothing of training."""

import sys

import pytest
import torch
import yaml
from facts.support import called, live, needed, reaches


def check_numeric(fact, samples):
    """A sample of each package refuses a tensor with a graph, or gives a result without one."""
    functions, x = called(fact), live(4, 4)
    assert [name.partition(".")[0] for name in samples] == [each.partition(".")[0] for each in fact.calls]
    for name, arguments in samples.items():
        assert not torch.is_tensor(functions[name](*arguments(x.detach().numpy()))), name
        try:
            result = functions[name](*arguments(x))
        except Exception as error:
            assert any(word in str(error) for word in ("requires grad", "numpy array", "__array_")), name
        else:
            assert not reaches(result, x), name


def test_arrays(fact):
    samples = {
        "numpy.exp": lambda x: [x],
        "scipy.special.softmax": lambda x: [x],
        "sklearn.metrics.mean_squared_error": lambda x: [x, x],
    }
    check_numeric(fact, samples)


def test_images(fact):
    samples = {
        "skimage.filters.gaussian": lambda x: [x],
        "cv2.blur": lambda x: [x, (2, 2)],
        "PIL.Image.fromarray": lambda x: [x],
    }
    check_numeric(fact, samples)


def test_progress_bars(fact):
    """Each gives the very items, and takes one only when it is asked."""
    for name, bar in called(fact).items():
        first, second = live(), live()
        source = iter([first, second])
        shown = iter(bar(source))
        assert next(shown) is first and next(source) is second, name


def test_command_lines(fact, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "fast"])
    received = []

    def main(mode):
        received.append(mode)
        sys.exit()

    for name, run in called(fact).items():
        with pytest.raises(SystemExit):
            run(main)
        assert "fast" in received.pop(), name


def test_yaml_loaders(fact):
    for name, load in called(fact).items():
        config = load("zero_optimization: {stage: 3}", **needed(load, {"Loader": yaml.SafeLoader}))
        assert config == {"zero_optimization": {"stage": 3}}, name
