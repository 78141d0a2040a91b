import inspect

import pytest
import torch
from facts.support import by_position, called, is_module_class, keyword, live, reaches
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


def has_slope(result, leaf):
    """Some step functions keep a graph, whose derivative is zero or an error."""
    try:
        return (
            result.requires_grad
            and torch.autograd.grad(result.sum(), leaf, retain_graph=True)[0].any().item()
        )
    except RuntimeError as error:
        assert "not implemented" in str(error)
        return False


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
        whole, empty = (
            getattr(torch, name)(x) if not hasattr(x, name) else getattr(x, name) for x in (live(), live(0))
        )
        if callable(whole):
            whole, empty = whole(), empty()
        assert not torch.is_tensor(whole), name
        assert name == "__hash__" or whole == empty, name


def test_tensor_hook(fact):
    """It gives no tensor, and its hook runs during the backward pass."""
    for name in fact.operations:
        x, seen = live(1), []
        assert not torch.is_tensor(getattr(x, name)(seen.append)) and not seen, name
        (3 * x).backward()
        assert [(each.grad if each is x else each).item() for each in seen] == [3], name
    assert "hooks-gradients" in fact.traits


def test_is_inference(fact):
    """It tells a tensor that was made in inference mode from its clone."""
    with torch.inference_mode():
        made = torch.ones(1)
    for name in fact.operations:
        assert [getattr(each, name)() for each in (made, made.clone())] == [True, False], name
    assert "asks-inference" in fact.traits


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


def test_variable(fact):
    """It makes a new leaf, even of a tensor that has a graph."""
    x = live()
    for variable in called(fact).values():
        assert not variable(x * 2).requires_grad
        leaf = variable(x * 2, **{keyword(fact, "trainable"): True})
        assert leaf.requires_grad and not reaches(leaf, x)


def test_tensor_constructors(fact):
    """Each keeps the graph of one tensor, and loses those of a list."""
    for name, construct in called(fact).items():
        if ".cuda." in name and not torch.cuda.is_available():
            continue
        x = live().to("cuda" if ".cuda." in name else "cpu")
        assert reaches(construct(x * 2), x) == ("keeps-one-tensor" in fact.traits), name
        assert not construct([x.sum(), x.mean()]).requires_grad, name


def test_nested_tensor(fact):
    """It copies, unlike `as_nested_tensor`."""
    x = live()
    for nest in called(fact).values():
        assert not nest([x * 2, x * 3], layout=torch.jagged).requires_grad
        leaf = nest([x * 2, x * 3], layout=torch.jagged, **{keyword(fact, "trainable"): True})
        assert leaf.requires_grad and not reaches(leaf.values(), x)
    assert torch.nested.as_nested_tensor([x * 2, x * 3], layout=torch.jagged).requires_grad


def test_packing(fact):
    """`data` is a field that keeps the graph, also after a recurrent layer."""
    x = torch.randn(3, 2, 4, requires_grad=True)
    for name, pack in called(fact).items():
        packed = pack(x, [3, 2]) if "padded" in name else pack(list(x))
        assert reaches(packed.data, x) and reaches(torch.nn.GRU(4, 4)(packed)[0].data, x), name


def test_step_functions(fact):
    x = live()
    binary = dict.fromkeys(("floor_divide", "gt", "ge", "lt", "le", "eq", "ne"), (0.3,))
    for name in fact.operations:
        arguments = (torch.ones(1),) if name == "bucketize" else binary.get(name, ())
        assert not any(has_slope(each, x) for each in uses(name, x, *arguments)), name


def test_draws(fact):
    """The result claims a graph, but its derivative is zero."""
    mean, deviation = live(), live()
    for name in fact.operations:
        for leaf in (mean, deviation):
            assert not any(has_slope(each, leaf) for each in uses(name, mean, deviation)), name


def test_discrete_draws(fact):
    x = live()
    for name in fact.operations:
        for result in uses(name, x / 2, *[1] * (name == "multinomial")):
            assert torch.equal(result, result.long()) and not has_slope(result, x), name


def test_sorts(fact):
    x = live()
    for name in fact.operations:
        for values, indices in uses(name, x, 1):
            assert has_slope(values, x) and not indices.is_floating_point(), name


def test_extremes(fact):
    """Only along an axis do they give indices too."""
    x = live()
    for name in fact.operations:
        assert all(reaches(each, x) for each in (*uses(name, x), *uses(name, x, live()))), name
        for values, indices in uses(name, x, 1):
            assert has_slope(values, x) and not indices.is_floating_point(), name


def test_integer_types(fact):
    for name in fact.attributes:
        kind = getattr(torch, name)
        cast = live().to(kind) if isinstance(kind, torch.dtype) else live().type(kind)
        assert not cast.is_floating_point() and not cast.requires_grad, name


def test_operations_that_save_their_output(fact):
    x = live()
    scatter = (0, torch.zeros(2, 4, dtype=torch.long), live(), "amax")
    special = {"softmax": (0,), "log_softmax": (0,), "scatter_reduce": scatter}
    for name in fact.operations:
        for result in uses(name, x, *special.get(name, ())):
            assert reaches(result, x), name
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                reaches(result.add_(1), x)


def test_operations_that_save_their_input(fact):
    for name in fact.operations:
        leaf, arguments = live(), [2] * (name == "pow")
        assert all(reaches(result, leaf) for result in uses(name, leaf, *arguments)), name
        result = getattr(x := leaf.clone(), name)(*arguments)
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            reaches(result, leaf)


def test_views(fact):
    """Inference mode makes no inference tensor of an ordinary one's view."""
    special = {"transpose": (0, 1), "permute": ((1, 0),), "expand": ((2, 4),), "chunk": (2,), "split": (1,)}
    for name in fact.operations:
        x = live()
        results = [getattr(x, name)(*special.get(name, ()))]
        with torch.inference_mode():
            results.append(getattr(torch.ones(2, 4), name)(*special.get(name, ())))
            results.append(getattr(x, name)(*special.get(name, ())))
        ordinary, of_a_new_one, of_an_old_one = (each[0] for each in results)
        assert reaches(ordinary, x) and of_a_new_one.is_inference() and not of_an_old_one.is_inference(), name


def test_computations(fact):
    mask = torch.ones(4, 4, dtype=torch.bool)
    special = {
        **dict.fromkeys(("pow", "repeat_interleave"), (2,)),
        **dict.fromkeys(("cumsum", "logsumexp", "clamp", "clip"), (0,)),
        **dict.fromkeys(("matmul", "mm"), (torch.ones(4, 4),)),
        "flip": ((1, 0),),
        "repeat": ((2, 4, 4),),
        "bmm": (torch.ones(1, 4, 4),),
        "masked_fill": (~mask, 0),
        "masked_select": (mask,),
        "type": (torch.double,),
    }
    for name in fact.operations:
        x = live(1, 4, 4) if name == "bmm" else live(4, 4)
        for operand in (x, x.detach()):
            for result in uses(name, operand, *special.get(name, ())):
                assert has_slope(result, x) == (operand is x), name


def test_lookups(fact):
    """The gradient passes to the values. An index that could carry one is refused."""
    for name in fact.operations:
        x, index = live(4), torch.zeros(4, dtype=torch.long)
        assert all(has_slope(result, x) for result in uses(name, x, 0, index)), name
        with pytest.raises((RuntimeError, IndexError)):
            getattr(x, name)(0, live(4).abs())


def test_distances(fact):
    """Either operand may be the target."""
    for name in fact.operations:
        x, y, distance = live(2, 4), torch.randn(2, 4), getattr(torch, name)
        assert reaches(distance(x, y), x) and distance(x, y).allclose(distance(y, x), atol=1e-4), name


def test_random_fills(fact):
    """What was in the tensor is lost, and a trainable weight takes them only through `.data` or `no_grad`."""
    for name in fact.operations:
        weight, arguments = nn.Parameter(torch.full((4,), 99.0)), [1.0] * (name == "fill_")
        with pytest.raises(RuntimeError, match="a leaf Variable that requires grad"):
            getattr(weight, name)(*arguments)
        getattr(weight.data, name)(*arguments)
        assert weight.abs().max() < 50, name


def test_in_place_functions(fact):
    for name, function in called(fact).items():
        for flag in (False, True):
            x = live(*[2] * (3 if name.endswith("1d") else 4)) * 1
            given = by_position(
                function, fact, "in-place", flag, {"input": x, "threshold": 1.0, "value": 0.0}
            )
            assert function(*given).requires_grad and (x._version > 0) == flag, name


def test_in_place_functions_with_a_setting(fact):
    test_in_place_functions(fact)


def test_in_place_functions_with_two_settings(fact):
    test_in_place_functions(fact)
