import torch
from facts.support import (
    check_optimizer,
    distinct,
    half_trained,
    keyword,
    trainable,
    training_state,
    with_gradient,
)


def test_optimizers(fact):
    for name, cls in distinct(fact).items():
        assert issubclass(cls, torch.optim.Optimizer), name
        settings = {"lr": 0.1} | ({"momentum": 0.9} if "SGD" in name or "LARS" in name else {})
        check_optimizer(lambda parameters, cls=cls, settings=settings: cls(parameters, **settings))


def test_overrides(fact):
    for get in distinct(fact).values():
        model, manager = half_trained(), get()
        before = training_state(model)
        manager.register_parameters(model.parameters())
        manager.override_config(model[1].weight, "optim_bits", 32)
        manager.register_module_override(model[1], "weight", {"optim_bits": 32})
        manager.initialize()
        assert training_state(model) == before


def test_embeddings(fact):
    for name, cls in distinct(fact).items():
        layer, weights = cls(4, 2), torch.rand(4, 2)
        layer(torch.tensor([1])).square().sum().backward()
        assert "weight" in with_gradient(layer), name
        assert cls(4, 2, **{keyword(fact, "weights"): weights}).weight.equal(weights), name


def test_quantized_layers(fact):
    for name, cls in distinct(fact).items():
        settings = {"has_fp16_weights": False} if "8bit" in name else {}
        assert trainable(cls(4, 4, **settings)) == {"bias"}, name
