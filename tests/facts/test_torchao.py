import torch
from facts.support import check_optimizer, distinct, trainable
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig


def model():
    return nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32))


def test_optimizers(fact):
    with torch.compiler.set_stance("force_eager"):  # each compiles its step
        for cls in distinct(fact).values():
            check_optimizer(cls)


def test_quantize(fact):
    """It changes the model in place. Whether that freezes the weights depends on the configuration."""
    simulated = QATConfig(weight_config=IntxFakeQuantizeConfig(torch.int8, "per_channel"), step="prepare")
    for quantize in distinct(fact).values():
        for config, trains in (simulated, True), (Int8WeightOnlyConfig(set_inductor_config=False), False):
            assert quantize(changed := model(), config) is None
            assert ("0.weight" in trainable(changed)) == trains


def test_inference_configurations(fact):
    for name, cls in distinct(fact).items():
        config = cls()
        config.set_inductor_config = False  # it would change torch's settings for the other tests
        quantize_(changed := model(), config)
        assert trainable(changed) == {"0.bias", "1.weight", "1.bias"} and "freezes-weights" in fact.traits, (
            name
        )
