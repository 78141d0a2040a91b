import peft
import pytest
import torch
from facts.support import called, mlp
from torch import nn

ATTENTION, OUT = "layers.0.self_attn", "layers.0.self_attn.out_proj"
FIRST, SECOND = "layers.0.linear1", "layers.0.linear2"


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)


def adapted(model):
    """The outermost submodules that have an adapter."""
    paths = [path for path, each in model.named_modules() if isinstance(each, peft.tuners.lora.LoraLayer)]
    return {path for path in paths if not any(path.startswith(f"{other}.") for other in paths)}


def check_injected(model):
    """The model itself is rewired, and nothing in it but the adapter may train."""
    assert adapted(model) == {"0"}
    assert not any(each.requires_grad for name, each in model.named_parameters() if "lora_" not in name)


def config():
    return peft.LoraConfig(target_modules=["0"])


def test_lora_config(fact):
    model = encoder()
    roles = {fact.roles["targets"][0]: ["linear1", "linear2"], fact.roles["excluded"][0]: ["linear2"]}
    peft.get_peft_model(model, peft.LoraConfig(**roles))
    assert adapted(model) == {FIRST}
    assert not [name for name, cls in called(fact).items() if not hasattr(cls, fact.roles["targets"][0])]


@pytest.mark.parametrize(
    ("targets", "keywords", "selected"),
    [
        (["out_proj"], {}, {OUT}),
        (["self_attn.out_proj", FIRST], {}, {OUT, FIRST}),
        (["proj", "linear.", "linear2"], {}, {SECOND}),  # whole components, and no regular expressions
        (r".*\.linear\d", {}, {FIRST, SECOND}),
        (r"out_proj|layers\.0\.self|.*linear1", {}, {FIRST}),  # a string must match in full
        ("all-linear", {}, {OUT, FIRST, SECOND}),
        ("ALL-LINEAR", {}, {OUT, FIRST, SECOND}),
        ("all-linear", {"exclude_modules": ["out_proj", "1"]}, {FIRST, SECOND}),
        ("all-linear", {"exclude_modules": ".*proj|linear1"}, {FIRST, SECOND}),
        ("all-linear", {"exclude_modules": ["self_attn"]}, {OUT, FIRST, SECOND}),  # not its children
        (["self_attn"], {}, {ATTENTION}),
        (["out_proj", "linear1"], {"modules_to_save": ["self_attn"]}, {FIRST}),
        (["out_proj", FIRST], {"layers_to_transform": [1], "layers_pattern": "layers"}, {FIRST}),
    ],
)
def test_targets(targets, keywords, selected):
    model = encoder()
    peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **keywords))
    assert adapted(model) == selected


@pytest.mark.parametrize(
    ("targets", "dead"),
    [
        ("all-linear", {OUT}),
        (["out_proj", "linear1"], {OUT}),
        (["self_attn"], set()),
        (["self_attn", "out_proj"], {OUT}),  # a second adapter, beside the one that self_attn's own brings
    ],
)
def test_an_adapter_on_out_proj_gets_no_gradient(targets, dead):
    model = encoder()
    peft.get_peft_model(model, peft.LoraConfig(target_modules=targets))(torch.rand(1, 3, 4)).sum().backward()
    untrained = [name for name, each in model.named_parameters() if each.requires_grad and each.grad is None]
    assert {name.partition(".lora_")[0] for name in untrained} == dead


def test_get_peft_model(fact):
    for name in ("get_peft_model", "PeftModel", "LoraModel"):
        model, x = mlp(), torch.ones(4)
        wrapper = called(fact)[f"peft.{name}"](model, config(), adapter_name="default")
        check_injected(model)
        assert torch.equal(wrapper(x), model(x)) and wrapper(x).requires_grad


def test_inject_adapter(fact):
    for inject in called(fact).values():
        model = mlp()
        assert inject(config(), model) is model
        check_injected(model)


def test_load_adapter(fact, tmp_path):
    peft.get_peft_model(mlp(), config()).save_pretrained(tmp_path)
    for trainable in (False, True):
        model = mlp()
        called(fact)["peft.PeftModel.from_pretrained"](model, tmp_path, is_trainable=trainable)
        check_injected(model)
        assert any(each.requires_grad for each in model.parameters()) == trainable


def test_base_model(fact):
    model = mlp()
    wrapper = peft.get_peft_model(model, config())
    for name in fact.attributes:
        assert list(map(id, getattr(wrapper, name).parameters())) == list(map(id, model.parameters()))
    assert wrapper.base_model.model is model
