import torch
from facts.support import called, trainable


def test_losses_with_weights(fact):
    for name, cls in called(fact).items():
        loss = cls(num_classes=3, embedding_size=4)
        loss(torch.randn(6, 4), torch.arange(6) % 3).backward()
        assert trainable(loss) and all(each.grad is not None for each in loss.parameters()), name
