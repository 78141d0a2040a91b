"""Grad mode, and the calls that differentiate."""

import pytest
import torch
from facts.support import called, keyword, live, reaches
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def test_grad_off(fact):
    x = live()
    for manager in called(fact).values():
        with manager():
            assert not reaches(x * 2, x)
        assert not reaches(manager()(lambda: x * 2)(), x)
        assert not reaches(manager(lambda: x * 2)(), x)
        assert reaches(x * 2, x)


def test_grad_on(fact):
    x = live()
    for manager in called(fact).values():
        with torch.no_grad():
            with manager():
                inside = x * 2
            decorated, after = manager()(lambda: x * 2)(), x * 2
        assert [reaches(each, x) for each in (inside, decorated, after)] == [True, True, False]
        with torch.inference_mode(), manager():
            assert not nn.Linear(4, 4)(x).requires_grad
            with torch.set_grad_enabled(True):
                assert not nn.Linear(4, 4)(x).requires_grad


def test_grad_set(fact):
    for switch in called(fact).values():
        with switch(False):
            assert not torch.is_grad_enabled()
            switch(True)
            assert torch.is_grad_enabled()
            switch(False)
        assert torch.is_grad_enabled()


def check_backward(fact, backward, shift):
    """`shift` is 1 for a method, whose receiver has no position."""
    x = live()
    backward(x.sum())
    assert x.grad is not None
    with pytest.raises(RuntimeError, match="does not require grad"):
        backward(x.sum().detach())
    for role in ("retains", "creates"):
        loss, gap = x.square().sum(), [None] * (fact.roles[role][0] + shift - 1)
        backward(loss, *gap, True)
        backward(loss, *gap, False)
        with pytest.raises(RuntimeError, match="a second time"):
            backward(loss)
    first, second = live(), live()
    shared = first.square().sum()
    backward(shared * second.sum(), **{keyword(fact, "inputs"): [second]})
    assert first.grad is None and second.grad is not None
    backward(shared)  # it was not freed


def test_backward(fact):
    for name in fact.methods:
        check_backward(fact, getattr(torch.Tensor, name), 1)


def test_backward_function(fact):
    for backward in called(fact).values():
        check_backward(fact, backward, 0)


def test_first_argument_of_a_tensors_backward_is_not_a_loss():
    x = live()
    (x * 2).backward(x.detach())
    assert torch.equal(x.grad, 2 * x)


def test_inference_mode(fact):
    """Unlike `no_grad`, it makes tensors that a layer cannot save for its backward pass."""
    x, layer = live(), nn.Linear(4, 4)
    for manager in called(fact).values():
        with manager():
            inside = x * 2
        for result in (inside, manager()(lambda: x * 2)(), manager(lambda: x * 2)()):
            assert not result.requires_grad
            assert result.is_inference() == ("inference" in fact.traits)
            with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
                layer(result)
        with manager(), torch.no_grad(), torch.enable_grad():
            assert not layer(x).requires_grad
        with torch.no_grad():
            plain = x * 2
            with manager(**{keyword(fact, "enabled"): False}):
                assert torch.is_grad_enabled()
        assert reaches(layer(plain), layer.weight)


def test_inference_mode__under_autocast():
    """A layer saves the converted copy, if one is needed."""
    with torch.inference_mode():
        single, half = torch.ones(4), torch.ones(4, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert nn.Linear(4, 4)(single).requires_grad
        with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
            nn.Linear(4, 4)(half)


def test_grad_mode_query(fact):
    for query in called(fact).values():
        assert query() is True
        for manager in (torch.no_grad, torch.inference_mode):
            with manager():
                assert query() is False


def test_differentiate(fact):
    for differentiate in called(fact).values():
        x = live()
        loss = x.square().sum()
        assert reaches(differentiate(loss, x, None, None, True)[0], x)  # which retains the graph too
        assert not differentiate(loss, x)[0].requires_grad
        assert x.grad is None
        with pytest.raises(RuntimeError, match="a second time"):
            differentiate(loss, x)
        with pytest.raises(RuntimeError, match="does not require grad"):
            differentiate(loss.detach(), x)


def test_function(fact):
    """Its `backward` stands in for what `forward` does, and owes a gradient for each input."""
    for base in called(fact).values():

        class Round(base):
            @staticmethod
            def forward(context, x, *rest):
                assert not torch.is_grad_enabled()
                return x.round()

            @staticmethod
            def backward(context, gradient):
                return 3 * gradient

        x = live(1)
        assert torch.autograd.grad(Round.apply(x), x)[0] == 3
        with pytest.raises(RuntimeError, match="incorrect number of gradients"):
            Round.apply(x, 2).backward()


def test_checkpoint(fact):
    """The reentrant kind, which is the default, records a block only if an input requires grad."""
    reentrant = keyword(fact, "reentrant")
    for checkpoint in called(fact).values():
        for keywords in ({}, {reentrant: True}, {reentrant: False}):
            layer = nn.Linear(4, 4)
            assert checkpoint(layer, torch.ones(4), **keywords).requires_grad == (False in keywords.values())
            checkpoint(layer, live(), **keywords).sum().backward()
            assert layer.weight.grad is not None
        assert not checkpoint(layer, torch.ones(4), **{reentrant: None}).requires_grad
        assert checkpoint(lambda x, times: x * times, torch.ones(()), times=3, **{reentrant: False}) == 3


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpoint_sequence(fact):
    """Every segment but the last is checkpointed."""
    for name, run in called(fact).items():
        for segments, is_reentrant, is_cut in ((2, True, True), (2, False, False), (1, True, False)):
            layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
            run(layers, segments, torch.ones(4), is_reentrant).sum().backward()
            assert [each.weight.grad is None for each in layers] == [is_cut, False], name


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpoint__looks_into_no_list(fact):
    for name, run in called(fact).items():
        assert not run(lambda listed: listed[0] * 2, [live()], use_reentrant=True).requires_grad, name
