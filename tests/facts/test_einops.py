from facts.support import called, live, reaches, trainable

ARGUMENTS = {
    "rearrange": ["a b -> (b a)"],
    "repeat": ["a b -> a b 2"],
    "reduce": ["a b -> a", "mean"],
    "einsum": ["a b -> b"],
}


def arguments(name):
    return ARGUMENTS[name.rpartition(".")[2].lower()]


def test_operations(fact):
    for name, function in called(fact).items():
        x = live(2, 3)
        assert reaches(function(x, *arguments(name)), x), name
        assert not function(x.detach(), *arguments(name)).requires_grad, name


def test_layers(fact):
    for name, cls in called(fact).items():
        x, layer = live(2, 3), cls(*arguments(name))
        assert reaches(layer(x), x) and not trainable(layer), name
