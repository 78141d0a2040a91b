import inspect
from contextlib import suppress

import pytest
import torch
from facts.support import called, live, reaches
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def loss_module(cls):
    sizes = {"in_features": 4, "num_classes": 4, "n_classes": 4, "cutoffs": [2]}
    return cls(**{key: sizes[key] for key in inspect.signature(cls).parameters if key in sizes})


def check_classification(losses):
    """With class indices as labels, the only graph is the prediction's."""
    x, labels = live(), torch.tensor([1, 2])

    def holds(loss):
        with suppress(RuntimeError, TypeError):  # it takes no class indices
            result = loss(input=x, target=labels)
            return result.ndim == 0 and reaches(result, x) and not loss(x.detach(), labels).requires_grad

    assert not [name for name, loss in losses.items() if not holds(loss)]


def test_classification_modules(fact):
    check_classification({name: loss_module(cls) for name, cls in called(fact).items()})


def test_loss_modules(fact):
    x = live()
    assert reaches(nn.MSELoss()(x, x.detach()), x)
    assert not nn.MSELoss()(x.detach(), x.detach()).requires_grad
    assert nn.MSELoss(reduction="none")(x, x).shape == x.shape
    assert nn.MSELoss(reduce=False)(x, x).shape == nn.MSELoss(None, None, "none")(x, x).shape == x.shape
    losses = {name: loss_module(cls) for name, cls in called(fact).items()}
    assert not [name for name, loss in losses.items() if list(loss.parameters())]
    assert not [name for name, loss in losses.items() if loss.reduction == "none"]


def test_classification_losses(fact):
    check_classification(called(fact))


def test_losses(fact):
    x, ones, classes = live().softmax(1), torch.ones(2), torch.tensor([1, 2])
    like = x.detach()
    others = {
        "cosine_embedding_loss": (like, ones),
        "cross_entropy": (classes,),
        "ctc_loss": (classes[:1], torch.tensor(2), torch.tensor(1)),
        "gaussian_nll_loss": (like, like),
        "linear_cross_entropy": (torch.ones(4, 4), classes),
        "margin_ranking_loss": (like, like),
        "multi_margin_loss": (classes,),
        "multilabel_margin_loss": (like.long(),),
        "nll_loss": (classes,),
        "triplet_margin_loss": (like, like),
        "triplet_margin_with_distance_loss": (like, like),
    }
    for name, loss in called(fact).items():
        rest = others.get(name.rpartition(".")[2], (like,))
        assert loss(x, *rest).ndim == 0, name
        assert reaches(loss(x, *rest), x), name
        assert not loss(like, *rest).requires_grad, name
