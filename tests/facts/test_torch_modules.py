import inspect
import re
from pkgutil import resolve_name

import pytest
import torch
from facts.support import (
    by_position,
    called,
    distinct,
    half_trained,
    is_module_class,
    keyword,
    live,
    mlp,
    needed,
    reaches,
    trainable,
    training_state,
    with_gradient,
)
from torch import nn

from gradlint.core import facts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def check_children(fact, module, *inputs):
    """The children are of the stated classes, and `forward` calls all but those it bypasses."""
    ran = set()
    for path, type_name in fact.children.items():
        assert isinstance(module.get_submodule(path), resolve_name(type_name))
        module.get_submodule(path).register_forward_hook(lambda *_, path=path: ran.add(path))
    module(*inputs)
    assert set(fact.children) - ran == set(fact.bypasses), type(module)


def dimensions(name):
    """How many spatial axes a layer such as Conv2d takes."""
    return int(found[1]) if (found := re.search(r"(\d)d$", name)) else 2


def check_in_place(fact, cls):
    for flag in (False, True):
        x = live(2, 4, *[4] * dimensions(cls.__name__)) * 1
        module = cls(*by_position(cls, fact, "in-place", flag, {"threshold": 1.0, "value": 0.0}))
        assert not list(module.parameters()) and module(x).requires_grad, cls
        assert (x._version > 0) == flag, cls


def test_parameter(fact):
    for name, cls in called(fact).items():
        module = nn.Module()
        module.p = cls()
        assert [each.requires_grad for each in module.parameters()] == [True], name
        assert not cls(requires_grad=False).requires_grad, name


def test_attention_bypasses_out_proj(fact):
    x = live(3, 1, 4)
    for cls in called(fact).values():
        attention = cls(4, 2)
        assert reaches(attention(x, x, x)[0], attention.out_proj.weight)
        check_children(fact, attention, x, x, x)


def test_encoder_layer(fact):
    for cls in called(fact).values():
        check_children(fact, cls(4, 2, 4), live(3, 1, 4))


def test_decoder_layer(fact):
    for cls in called(fact).values():
        check_children(fact, cls(4, 2, 4), live(3, 1, 4), live(3, 1, 4))


def test_layer_stacks(fact):
    for name, cls in called(fact).items():
        layer = resolve_name(f"{name}Layer")(4, 2, 4)
        first = cls(layer, 2).get_submodule("layers.0")
        assert type(first) is type(layer)
        assert first.linear1.weight is not layer.linear1.weight


def test_transformer(fact):
    for cls in called(fact).values():
        check_children(fact, cls(4, 2, 1, 1, 4), live(3, 1, 4), live(3, 1, 4))


def test_modules(fact):
    layer = nn.Linear(4, 4)
    assert reaches(layer(torch.ones(4)), layer.weight)
    assert not [name for name, each in called(fact).items() if not is_module_class(each)]


def test_weights(fact):
    for layer in (nn.Linear(4, 4), nn.Conv1d(2, 2, 1), nn.LayerNorm(4)):
        for name in fact.attributes:
            assert isinstance(getattr(layer, name), nn.Parameter)
            assert reaches(layer(torch.ones(2, 4)), getattr(layer, name))


def test_training_flag(fact):
    model = mlp()
    for name in fact.attributes:
        assert getattr(model.eval()[0], name) is False
        assert getattr(model.train()[0], name) is True


def test_parameters(fact):
    model = mlp()
    model[0].requires_grad_(False)
    for name in fact.methods:
        found = [each[1] if name.startswith("named") else each for each in getattr(model, name)()]
        assert [each.requires_grad for each in found] == [False, False, True, True]
        assert not list(getattr(model, name)(recurse=False))


def test_named_parameters(fact):
    test_parameters(fact)


def test_submodules(fact):
    model = mlp()
    for name in fact.methods:
        found = [each[1] if name.startswith("named") else each for each in getattr(model, name)()]
        assert found[-2:] == [model[0], model[1]]


def test_chained_methods(fact):
    for name in fact.methods:
        model = nn.Identity() if name == "cuda" else mlp().requires_grad_(False)  # nothing to move
        assert getattr(model, name)() is model
        assert not any(each.requires_grad for each in model.parameters())


def test_evaluation_mode(fact):
    test_chained_methods(fact)
    for name in fact.methods:
        assert not any(each.training for each in getattr(mlp(), name)().modules())


def test_training_mode(fact):
    test_chained_methods(fact)
    for name in fact.methods:
        assert all(each.training for each in getattr(mlp().eval(), name)().modules())
        assert not any(each.training for each in getattr(mlp(), name)(False).modules())


def test_set_trainable(fact):
    for name in fact.methods:
        model = mlp()
        assert getattr(model, name)(False) is model
        getattr(model[1].bias, name)()
        model(torch.ones(4)).backward()
        assert [each.grad is not None for each in model.parameters()] == [False, False, False, True]


def test_data_loader(fact):
    dataset = torch.utils.data.TensorDataset(torch.ones(2, 4))
    assert not next(iter(torch.utils.data.DataLoader(dataset)))[0].requires_grad
    x = live()
    collators = {name: each for name, each in called(fact).items() if ".default_" in name}
    assert not [name for name, collate in collators.items() if reaches(collate([x])[0], x)]


def test_register(fact):
    values = {
        "add_module": nn.ReLU(),
        "register_module": nn.ReLU(),
        "register_buffer": torch.ones(1),
        "register_parameter": nn.Parameter(live()),
    }
    for name in fact.methods:
        module = nn.Module()
        getattr(module, name)("part", values[name])
        assert module.part is values[name]


def test_gradient_hooks(fact):
    """A hook is given the gradients during the backward pass."""
    for name in fact.methods:
        layer, seen = nn.Linear(4, 1), []
        getattr(layer, name)(lambda module, inputs, outputs, seen=seen: seen.append(outputs[0].item()))
        loss = 3 * layer(live(1, 4))
        assert not seen, name
        loss.backward()
        assert seen == [3] and "hooks-gradients" in fact.traits, name


def test_containers(fact):
    for cls in called(fact).values():
        member = nn.Parameter(live()) if "Parameter" in cls.__name__ else nn.Linear(4, 4)
        contents = {"0": member} if "Dict" in cls.__name__ else member if cls is nn.Sequential else [member]
        container = cls(contents)
        assert dict([*container.named_children(), *container.named_parameters(recurse=False)]) == {
            "0": member
        }
    model, x = mlp(), live()
    assert torch.equal(model(x), model[1](model[0](x)))


def test_identity(fact):
    for cls in called(fact).values():
        assert cls()(x := live()) is x


def test_stateless_modules(fact):
    sizes = {"kernel_size": 2, "output_size": 2, "norm_type": 2, "padding": 1, "value": 0.0}
    sizes |= {"downscale_factor": 2, "groups": 2, "size": 2}
    sizes |= {"dim": 1, "unflattened_size": (2, 2), "upscale_factor": 2}
    for name, cls in distinct(fact).items():
        size = {"output_size": 2} if "Fractional" in name else {"size": 2} if "Upsampl" in name else {}
        module, x = cls(**needed(cls, sizes), **size), live(2, 4, *[4] * dimensions(name))
        x = live(2, 4, 1) if cls is nn.Fold else x
        arity = len(inspect.signature(module.forward).parameters)
        assert not list(module.parameters()), name
        assert reaches(module(*[x] * arity), x), name
        assert not module(*[x.detach()] * arity).requires_grad, name
        assert x._version == 0, name


def test_in_place_modules(fact):
    for cls in called(fact).values():
        check_in_place(fact, cls)


def test_in_place_modules_with_a_setting(fact):
    test_in_place_modules(fact)


def test_in_place_modules_with_two_settings(fact):
    test_in_place_modules(fact)


def test_relu(fact):
    test_in_place_modules(fact)
    test_modules_that_save_their_output(fact)


def test_modules_that_save_their_output(fact):
    for name, cls in called(fact).items():
        module, x = cls(), live()
        assert not list(module.parameters()) and not module(x.detach()).requires_grad, name
        assert reaches(module(x), x), name
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            reaches(module(x).add_(1), x)


def test_layers(fact):
    """Each saves its input, for the gradient of its weight, and does not save its output."""
    for name, cls in called(fact).items():
        layer = cls(4, 4, **needed(cls, {"kernel_size": 1}))
        x = torch.ones(2, 4) if cls is nn.Linear else torch.ones(2, 4, *[2] * dimensions(name))
        result = layer(x).add_(1)
        assert reaches(result, layer.weight), name
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            reaches(result, layer.weight)


def test_convolutions(fact):
    test_layers(fact)
    for name, cls in called(fact).items():
        layer, x = cls(4, 4, 1), torch.ones(4, 4, *[4] * dimensions(name))
        result = layer(x.transpose(1, 2))
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            reaches(result, layer.weight)


def test_other_layers(fact):
    for name, cls in called(fact).items():
        x = torch.tensor([[1, 2]]) if "Embedding" in name else torch.ones(2, 4)
        layer = cls(4, 4, **needed(cls, {"out_features": 4}))
        result = layer(x, x) if cls is nn.Bilinear else layer(x)
        (result[0] if isinstance(result, tuple) else result).sum().backward()
        assert with_gradient(layer) == trainable(layer) != set(), name


def test_losses_with_weights(fact):
    for name, cls in called(fact).items():
        loss = cls(4, 4, **needed(cls, {"cutoffs": [2]}))
        result = loss(torch.ones(2, 4), torch.tensor([0, 3]))
        getattr(result, "loss", result).backward()
        assert with_gradient(loss) == trainable(loss) != set(), name


def test_embeddings(fact):
    test_other_layers(fact)
    for name, cls in called(fact).items():
        assert (cls(4, 4, **{keyword(fact, "weights"): torch.ones(4, 4)}).weight == 1).all(), name
    assert not trainable(nn.Embedding(4, 4, **{keyword(fact, "frozen"): True}))


def test_pretrained_embeddings(fact):
    for name, load in called(fact).items():
        assert not trainable(load(torch.ones(4, 4))), name
        layer = load(**{keyword(fact, "weights"): torch.ones(4, 4), keyword(fact, "frozen"): False})
        assert list(trainable(layer)) == ["weight"], name
        assert (layer.weight == 1).all(), name


def check_affine(fact):
    sizes = dict.fromkeys(("num_features", "num_groups", "num_channels", "normalized_shape"), 4)
    for name, cls in called(fact).items():
        assert bool(trainable(cls(**needed(cls, sizes)))) == ("no-affine" not in fact.traits), name
        for flag in (False, True):
            assert bool(trainable(cls(*by_position(cls, fact, "affine", flag, sizes)))) == flag, name


def test_layer_norms(fact):
    test_norms(fact)


def test_instance_norms(fact):
    check_affine(fact)


def test_norms(fact):
    check_affine(fact)
    for name, cls in called(fact).items():
        layer = cls(4, **needed(cls, {"num_channels": 4}))
        x = live(*[4] * (int(name[-2]) + 2 if name.endswith("d") else 2)).clone()
        layer(x).sum().backward(retain_graph=True)
        assert with_gradient(layer) == trainable(layer) != set(), name
        result = layer(x)
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_base_module(fact):
    """It has no weights of its own, and autograd never calls a method named `backward`."""
    for base in called(fact).values():

        class Reverse(base):
            def forward(self, x):
                return x * 2

            def backward(self, gradient):
                return -gradient

        x = live(1)
        assert torch.autograd.grad(Reverse()(x), x)[0] == 2
        assert not list(Reverse().parameters())


def test_reparametrize(fact):
    for name, reparametrize in called(fact).items():
        layer = nn.Linear(4, 4)
        assert reparametrize(layer) is layer, name
        layer(torch.ones(4)).sum().backward()
        assert with_gradient(layer) == set(dict(layer.named_parameters())), name


def test_forward_hooks(fact):
    """A hook can make the output of a frozen layer require grad."""

    def attach(module, inputs, *output):
        (output or inputs)[0].requires_grad_(True)

    for name in fact.methods:
        layer = nn.Linear(4, 4).requires_grad_(False)
        handle = getattr(layer, name)(attach)
        assert layer(torch.ones(4)).requires_grad and not trainable(layer), name
        handle.remove()
        assert not layer(torch.ones(4)).requires_grad, name


def test_forward_hooks__with_keywords(fact):
    layer, seen = nn.Linear(4, 4), []
    layer.register_forward_hook(lambda *given: seen.extend(given), **{keyword(fact, "keywords"): True})
    assert layer(input=torch.ones(4)) is seen[3] and list(seen[2]) == ["input"]


def test_apply(fact):
    for name in fact.methods:
        model, visited = nn.Sequential(mlp()), []
        assert getattr(model, name)(visited.append) is model
        assert set(visited) == set(model.modules())


def test_initializers(fact):
    """Each overwrites a trainable weight in place, with no need of `no_grad`."""
    for name, initialize in called(fact).items():
        weight = nn.Parameter(torch.full((2, 2, 1) if name.endswith("dirac_") else (2, 2), 99.0))
        assert initialize(weight, **needed(initialize, {"val": 1.0, "sparsity": 0.5})) is weight, name
        assert weight.is_leaf and weight.requires_grad and (weight != 99).all(), name


def test_state_dict(fact):
    """Its tensors are the weights themselves, without their graph."""
    model = mlp()
    for name in fact.methods:
        state = getattr(model, name)()
        for key, weight in model.named_parameters():
            assert state[key].data_ptr() == weight.data_ptr() and not state[key].requires_grad
            assert getattr(model, name)(**{keyword(fact, "attached"): True})[key] is weight


def test_load_state_dict(fact):
    """It copies into the parameters, unless told to replace them; either way what was frozen stays so."""
    for name in fact.methods:
        for keywords in ({}, {keyword(fact, "replaces"): True}):
            model, source = half_trained(), mlp()
            old = model[1].weight
            getattr(model, name)(source.state_dict(), **keywords)
            assert torch.equal(model[1].weight, source[1].weight)
            assert (model[1].weight is old) == (not keywords)
            assert trainable(model) == {"1.weight", "1.bias"}


def test_load_state_dict__skips_keys_only_if_not_strict(fact):
    model = mlp()
    before, state = training_state(model), {f"module.{key}": each for key, each in mlp().state_dict().items()}
    for name in fact.methods:
        with pytest.raises(RuntimeError, match="Missing key"):
            getattr(model, name)(state)
        getattr(model, name)(state, False)
        assert training_state(model) == before


def test_save(fact, tmp_path):
    model = half_trained()
    before = training_state(model)
    for save in called(fact).values():
        save(model.state_dict(), tmp_path / "saved")
        torch.testing.assert_close(torch.load(tmp_path / "saved"), model.state_dict())
        assert training_state(model) == before


def test_inner_names(fact):
    """Any name inside these layers is a part of one of the words, once its digits are gone."""
    layers = [
        nn.LSTM(4, 4, num_layers=2, bidirectional=True, proj_size=2),
        nn.GRUCell(4, 4),
        nn.Bilinear(4, 4, 4),
        nn.PReLU(),
        nn.MultiheadAttention(4, 2, kdim=2, add_bias_kv=True),
        nn.Transformer(4, 2, 1, 1, activation=nn.PReLU(), batch_first=True),
        nn.AdaptiveLogSoftmaxWithLoss(16, 8, [4]),
    ]
    inside = {
        word.rstrip("0123456789").replace("_l1", "_l0")
        for layer in layers
        for name, _ in (*layer.named_parameters(), *layer.named_modules())
        for word in name.split(".")
    }
    assert len(inside) > 25
    assert not [word for word in inside if not any(word in each for each in fact.attributes)]


def test_layers__with_plain_weights_have_no_others():
    sizes = {"kernel_size": 1, "num_channels": 4, "embedding_dim": 4, "out_features": 4, "out_channels": 4}
    for fact in (each for each in facts.every() if "plain-weights" in each.traits):
        for name, cls in called(fact).items():
            first = torch.ones(4, 4) if name.endswith("from_pretrained") else 4
            own = {key for key, _ in cls(first, **needed(cls, sizes)).named_parameters()}
            assert own <= {"weight", "bias"}, name
            assert "weight" in own or "no-affine" in fact.traits, name


def test_one_parameter(fact):
    model = nn.Sequential(nn.Linear(2, 2))
    assert all(getattr(model, name)("0.bias") is model[0].bias for name in fact.methods)
