import torch
from facts.support import called, trainable


def test_layers(fact):
    edges = torch.tensor([[0, 1, 2], [1, 2, 0]])
    for name, cls in called(fact).items():
        has_relations, has_an_order = name.endswith("RGCNConv"), name.endswith("ChebConv")
        layer = cls(4, 4, *[2] * (has_relations or has_an_order))
        layer(torch.randn(3, 4), edges, *[torch.tensor([0, 1, 1])] * has_relations).sum().backward()
        assert trainable(layer) and any(each.grad is not None for each in layer.parameters()), name
