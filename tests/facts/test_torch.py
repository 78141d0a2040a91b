import inspect
from contextlib import suppress
from pkgutil import resolve_name

import pytest
import torch
from facts.support import called, is_module_class, live, mlp, on_one_rank, reaches
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def uses(name, tensor, *arguments):
    """The results of `t.name`, `t.name(...)` and `torch.name(t, ...)`, as far as each exists."""
    results = []
    if hasattr(tensor, name):
        member = getattr(tensor.clone(), name)
        results.append(member(*arguments) if inspect.isroutine(member) else member)
    if inspect.isroutine(function := getattr(torch, name, None)):
        results.append(function(tensor, *arguments))
    assert results, name
    return results


def slopes(name):
    """The derivatives of a binary operation at (3, 2), for each way to write it."""
    a, b = torch.tensor(3.0, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    return {tuple(each.item() for each in torch.autograd.grad(result, (a, b))) for result in uses(name, a, b)}


def check_children(fact, module, *inputs):
    """The children are of the stated classes, and `forward` calls all but those it bypasses."""
    ran = set()
    for path, type_name in fact.children.items():
        assert isinstance(module.get_submodule(path), resolve_name(type_name))
        module.get_submodule(path).register_forward_hook(lambda *_, path=path: ran.add(path))
    module(*inputs)
    assert set(fact.children) - ran == set(fact.bypasses), type(module)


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


# Grad mode


def test_grad_off(fact):
    x = live()
    for manager in called(fact).values():
        with manager():
            assert not reaches(x * 2, x)
        assert not reaches(manager()(lambda: x * 2)(), x)
        assert not reaches(manager(lambda: x * 2)(), x)
        assert reaches(x * 2, x)


def test_inference_mode_false_switches_gradients_on():
    with torch.no_grad(), torch.inference_mode(False):
        assert torch.is_grad_enabled()


def test_grad_on(fact):
    x = live()
    for manager in called(fact).values():
        with torch.no_grad():
            with manager():
                inside = x * 2
            decorated, after = manager()(lambda: x * 2)(), x * 2
        assert [reaches(each, x) for each in (inside, decorated, after)] == [True, True, False]


def test_grad_set(fact):
    for switch in called(fact).values():
        with switch(False):
            assert not torch.is_grad_enabled()
            switch(True)
            assert torch.is_grad_enabled()
            switch(False)
        assert torch.is_grad_enabled()


def test_backward(fact):
    for backward in (*called(fact).values(), *(getattr(torch.Tensor, name) for name in fact.methods)):
        x = live()
        backward(x.sum())
        assert x.grad is not None
        with pytest.raises(RuntimeError, match="does not require grad"):
            backward(x.sum().detach())


def test_first_argument_of_a_tensors_backward_is_not_a_loss():
    x = live()
    (x * 2).backward(x.detach())
    assert torch.equal(x.grad, 2 * x)


def test_scale_loss(fact):
    x = live()
    for scale in called(fact).values():
        assert reaches(scale(torch.amp.GradScaler("cpu"), x.sum()), x)
        assert not scale(torch.amp.GradScaler("cpu"), x.sum().detach()).requires_grad


# Modules


def test_parameter(fact):
    for name, cls in called(fact).items():
        module = nn.Module()
        module.p = cls()
        assert [each.requires_grad for each in module.parameters()] == [True], name
        assert not cls(requires_grad=False).requires_grad, name


@on_one_rank
def test_wrappers(fact):
    for name, wrap in called(fact).items():
        model = mlp()
        wrapper = wrap(model, backend="eager") if wrap is torch.compile else wrap(model)
        wrapper(torch.ones(1, 4)).sum().backward()
        assert list(map(id, wrapper.parameters())) == list(map(id, model.parameters())), name
        assert model[0].weight.grad is not None, name


@on_one_rank
def test_wrapped_module(fact):
    model = mlp()
    wrappers = [nn.parallel.DistributedDataParallel(model), torch.compile(model, backend="eager")]
    for name in fact.attributes:
        assert any(getattr(wrapper, name, None) is model for wrapper in wrappers), name


def test_containers(fact):
    layer = nn.Linear(4, 4)
    contents = {nn.Sequential: layer, nn.ModuleList: [layer], nn.ModuleDict: {"0": layer}}
    for cls in called(fact).values():
        assert dict(cls(contents[cls]).named_children()) == {"0": layer}
    model, x = mlp(), live()
    assert torch.equal(model(x), model[1](model[0](x)))


def test_classification_modules(fact):
    check_classification({name: loss_module(cls) for name, cls in called(fact).items()})


def test_loss_modules(fact):
    x = live()
    assert reaches(nn.MSELoss()(x, x.detach()), x)
    assert not nn.MSELoss()(x.detach(), x.detach()).requires_grad
    assert nn.MSELoss(reduction="none")(x, x).shape == x.shape
    losses = {name: loss_module(cls) for name, cls in called(fact).items()}
    assert not [name for name, loss in losses.items() if list(loss.parameters())]
    assert not [name for name, loss in losses.items() if loss.reduction == "none"]


def test_stateless_modules(fact):
    for name, cls in called(fact).items():
        module, x = cls(), live()
        arity = len(inspect.signature(module.forward).parameters)
        assert not list(module.parameters()), name
        assert reaches(module(*[x] * arity), x), name
        assert not module(*[x.detach()] * arity).requires_grad, name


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


def test_set_trainable(fact):
    for name in fact.methods:
        model = mlp()
        assert getattr(model, name)(False) is model
        getattr(model[1].bias, name)()
        model(torch.ones(4)).backward()
        assert [each.grad is not None for each in model.parameters()] == [False, False, False, True]


def test_bookkeeping(fact):
    model = mlp()
    model[0].requires_grad_(False)
    for name in fact.methods:
        getattr(model, name)(*[lambda *_: None] * name.startswith("register"))
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.autocast("cpu"):
        model(torch.ones(4)).backward()
    for name, clip in called(fact).items():
        if "clip_grad" in name:
            clip(model.parameters(), 1.0)  # a missing `.grad` is no error
    optimizer.step()
    assert [(p.requires_grad, p.grad is not None) for p in model.parameters()][1:3] == [(0, 0), (1, 1)]
    assert not [name for name, each in called(fact).items() if is_module_class(each)]


def test_data_loader(fact):
    dataset = torch.utils.data.TensorDataset(torch.ones(2, 4))
    assert not next(iter(torch.utils.data.DataLoader(dataset)))[0].requires_grad
    x = live()
    collators = {name: each for name, each in called(fact).items() if ".default_" in name}
    assert not [name for name, collate in collators.items() if reaches(collate([x])[0], x)]


# Tensors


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


def test_detach(fact):
    x = live(1)
    for name in fact.operations:
        if name == "numpy":
            with pytest.raises(RuntimeError, match="requires grad"):
                x.numpy()
            results = [x.numpy(force=True)]
        else:
            results = uses(name, x.numpy(force=True) if name == "from_numpy" else x)
        assert not any(getattr(each, "requires_grad", False) for each in results), name


def test_fresh_tensors(fact):
    x = live()
    special = {"full": ((2,), 1.0), "randint": (2, (2,)), "linspace": (0, 1, 2), "full_like": (x, 1.0)}
    for name in fact.operations:
        make = getattr(x if name.startswith("new_") else torch, name)
        assert not make(*special.get(name, (x,) if name.endswith("_like") else (2,))).requires_grad, name


def test_sizes(fact):
    """They are plain numbers, and wrong for the empty placeholder that ZeRO-3 leaves."""
    for name in fact.operations:
        assert all(isinstance(each, int | torch.Size) for each in uses(name, live())), name
        assert uses(name, live()) != uses(name, torch.empty(0)), name


def test_metadata(fact):
    """None gives a tensor, and none depends on the values or the shape."""
    for name in fact.operations:
        hook = [lambda _: None] * name.startswith("register")
        whole, empty = (
            getattr(torch, name)(x) if not hasattr(x, name) else getattr(x, name) for x in (live(), live(0))
        )
        if callable(whole):
            whole, empty = whole(*hook), empty(*hook)
        assert not torch.is_tensor(whole), name
        assert hook or name == "__hash__" or whole == empty, name


def test_register(fact):
    values = {
        "add_module": nn.ReLU(),
        "register_buffer": torch.ones(1),
        "register_parameter": nn.Parameter(live()),
    }
    for name in fact.methods:
        module = nn.Module()
        getattr(module, name)("part", values[name])
        assert module.part is values[name]


def test_sums(fact):
    for name in fact.operations:
        assert slopes(name) == {(1, 1)}, name


def test_differences(fact):
    for name in fact.operations:
        assert slopes(name) == {(-1, 1) if name.startswith("__r") else (1, -1)}, name


def test_products(fact):
    for name in fact.operations:
        assert slopes(name) == {(0.5, -0.75) if "div" in name else (2, 3)}, name


def test_reductions(fact):
    x = live()
    for name in fact.operations:
        assert all(each.ndim == 0 and reaches(each, x) for each in uses(name, x)), name
        assert all(each.ndim == 1 for each in uses(name, x, 0)), name


def test_joins(fact):
    x = live()
    for name in fact.operations:
        total = getattr(torch, name)([x.sum(), 5 * x.sum().detach()]).sum()
        assert torch.equal(torch.autograd.grad(total, x)[0], torch.ones_like(x)), name


def test_conversions(fact):
    """The graph of the first operand is kept; the others give only a type or a shape."""
    x, other = live(), live()
    special = {"to": (other,), "unsqueeze": (0,), "view": ((8,),), "reshape": ((8,),)}
    for name in set(fact.operations) - {"cuda"}:
        for result in uses(name, x, *special.get(name, (other,) if name.endswith("_as") else ())):
            assert reaches(result, x), name
            assert not reaches(result, other), name


def test_no_grad_does_not_cut_an_operation_that_returns_its_operand():
    x = live()
    y = x * 2
    with torch.no_grad():
        same = [y.to("cpu"), y.cpu(), y.float(), y.type_as(x), y.contiguous(), y.mul_(2), nn.Identity()(y)]
        cut = [y.double(), y.clone(), y.view(8), y.squeeze(), -y]
    assert all(reaches(each, x) for each in same)
    assert not any(reaches(each, x) for each in cut)


def test_functions(fact):
    x, functions = live(4, 4), called(fact)
    for name in ("exp", "log", "linalg.norm", "nn.functional.gelu", "nn.functional.normalize"):
        function = functions[f"torch.{name}"]
        assert reaches(function(x), x), name
        assert not function(x.detach()).requires_grad, name
        with torch.no_grad():
            assert not function(x).requires_grad, name
    assert not [name for name, each in functions.items() if is_module_class(each)]
