import deepspeed
import peft
import pytest
import torch
import transformers as hf
from facts.checkpointing import REENTRANT, learns, lora
from facts.support import (
    IDS,
    bert_config,
    called,
    keyword,
    llama,
    mlp,
    on_one_rank,
    t5,
    trainable,
    training_state,
    with_gradient,
    zero_config,
)
from torch import nn

from gradlint.checks.gl702_adapter_loaded_frozen import SAVED_CONFIG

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


def test_lora_config__for_inference(fact):
    model = mlp()
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], **{keyword(fact, "frozen"): True}))
    assert adapted(model) == {"0"} and not trainable(model)


def test_saved_config(fact, tmp_path):
    """What is saved with an adapter is the configuration for inference, and no keyword overrides it."""
    peft.get_peft_model(mlp(), config()).save_pretrained(tmp_path)
    for name, load in called(fact).items():
        assert isinstance(load(tmp_path), peft.LoraConfig), name
        assert not trainable(peft.get_peft_model(mlp(), load(tmp_path))), name
        loaded = load(tmp_path, inference_mode=False)
        assert loaded.inference_mode, name
        loaded.inference_mode = False
        assert trainable(peft.get_peft_model(mlp(), loaded)), name


def test_tasks_that_keep_the_head(fact):
    """These tasks, and no others, leave a new head trainable."""
    for task in peft.TaskType:
        model = (hf.BertForQuestionAnswering if task == "QUESTION_ANS" else hf.BertForSequenceClassification)(
            bert_config()
        )
        model.prepare_inputs_for_generation = model._prepare_encoder_decoder_kwargs_for_generation = None
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["query"], task_type=task))
        assert any("lora_" not in name for name in trainable(model)) == (task.name in fact.attributes), task


def save_adapter(loader, folder):
    """Save a base model and an adapter of the kind that the loader takes. Returns the base model's class."""
    kind = loader.__name__.removeprefix("Auto").removeprefix("PeftModel")
    task = next(
        (
            task
            for task, cls in peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.items()
            if cls.__name__ == f"PeftModel{kind}"
        ),
        None,
    )
    auto = getattr(hf, f"AutoModel{kind}", hf.AutoModel)
    base = auto.from_config(t5().config if task == "SEQ_2_SEQ_LM" else llama().config)
    base.save_pretrained(folder / "base")
    adapter = peft.LoraConfig(target_modules=["q", "q_proj"], task_type=task)
    peft.get_peft_model(auto.from_pretrained(folder / "base"), adapter).save_pretrained(
        folder / "adapter", save_embedding_layers=False
    )
    return auto


def check_loaded(model, is_trainable):
    assert adapted(model)
    assert any("lora_" in name for name in trainable(model)) == is_trainable
    assert all("lora_" in name or "modules_to_save" in name for name in trainable(model))


def test_load_adapter(fact, tmp_path):
    """It is frozen unless asked otherwise."""
    for name, load in called(fact).items():
        auto = save_adapter(load.__self__, folder := tmp_path / name)
        for keywords in ({}, {keyword(fact, "trainable"): True}):
            model = auto.from_pretrained(folder / "base")
            load(model, folder / "adapter", **keywords)
            check_loaded(model, bool(keywords))
            assert keywords or not trainable(model), (name, trainable(model))


def test_load_adapter_and_base(fact, tmp_path):
    for name, load in called(fact).items():
        save_adapter(load.__self__, folder := tmp_path / name)
        for keywords in ({}, {keyword(fact, "trainable"): True}):
            model = load(folder / "adapter", **keywords)
            assert isinstance(model.get_base_model(), hf.PreTrainedModel), name
            check_loaded(model, bool(keywords))
            assert keywords or not trainable(model), (name, trainable(model))


def test_load_another_adapter(fact, tmp_path):
    """A model of transformers takes it as its first adapter. Beside another, it leaves that one in use."""
    save_adapter(peft.PeftModelForCausalLM, tmp_path)
    for name in fact.methods:
        for keywords in ({}, {keyword(fact, "trainable"): True}):
            model = llama()
            getattr(model, name)(str(tmp_path / "adapter"), **keywords)
            check_loaded(model, bool(keywords))
        wrapper = peft.get_peft_model(llama(), lora())
        getattr(wrapper, name)(tmp_path / "adapter", "other")
        assert adapters_that_learn(wrapper) == {"default"}


def adapters_that_learn(model):
    model.zero_grad()
    learns(model)
    return {name.split(".")[-2] for name in with_gradient(model)}


def test_add_adapter(fact):
    """Given a configuration first, it injects. Given a name first, it adds an adapter that is not in use."""
    for name in fact.methods:
        model = llama()
        getattr(model, name)(**{keyword(fact, "config"): lora()})
        check_loaded(model, True)
        assert adapters_that_learn(model) == {"default"}
        assert model.get_input_embeddings()(IDS).requires_grad == ("attaches-inputs" in fact.traits)
        wrapper = peft.get_peft_model(llama(), lora())
        getattr(wrapper, name)("other", lora())
        assert adapters_that_learn(wrapper) == {"default"}


def test_a_saved_adapter_is_known_by_its_configuration(tmp_path):
    peft.get_peft_model(llama(), peft.LoraConfig()).save_pretrained(tmp_path)
    assert (tmp_path / SAVED_CONFIG).is_file()


def test_spares_tokens(fact):
    """Rows that a resize adds are frozen with the rest, unless the configuration names them."""
    for settings in ({}, {fact.attributes[0]: [5]}):
        model = llama()
        model.resize_token_embeddings(model.config.vocab_size + 1, mean_resizing=False)
        wrapper = peft.get_peft_model(model, peft.LoraConfig(**settings))
        assert any("embed_tokens" in name for name in trainable(wrapper)) == bool(settings)


def test_switch_adapter(fact):
    """The adapter that it leaves gets no gradient, even from a forward pass that has already run."""
    test_choose_adapter(fact)
    wrapper = peft.get_peft_model(llama(), lora())
    wrapper.add_adapter("other", lora())
    ids = torch.tensor([[1, 2, 3]])
    loss = wrapper(ids).logits.sum()
    wrapper.set_adapter("other")
    (loss + wrapper(ids).logits.sum()).backward()
    assert {name.split(".")[-2] for name, p in wrapper.named_parameters() if p.grad is not None} == {"other"}


def test_choose_adapter(fact):
    """Each can make a frozen adapter learn."""
    for name in fact.methods:
        wrapper = peft.get_peft_model(llama(), lora()).requires_grad_(False)
        getattr(wrapper, name)(*["default"] * name.startswith("set"))
        assert adapters_that_learn(wrapper) == {"default"}, name


@pytest.mark.parametrize("options", [None, REENTRANT])
def test_prepare_for_kbit(fact, options):
    """It freezes even an adapter. On a quantized model it switches checkpointing on, and hooks the inputs."""
    for prepare in called(fact).values():
        model = llama()
        model.add_adapter(lora())
        model.is_loaded_in_4bit = True  # all that it asks of a quantized model
        assert prepare(model, True, options) is model
        assert not trainable(model)
        assert model.get_input_embeddings()(IDS).requires_grad == ("attaches-inputs" in fact.traits)


def test_prepare_for_kbit__hooks_nothing_without_checkpointing(fact):
    for prepare in called(fact).values():
        plain, quantized = llama(), llama()
        quantized.is_loaded_in_4bit = True
        for model in (prepare(plain), prepare(quantized, use_gradient_checkpointing=False)):
            assert not model(IDS).logits.requires_grad


def test_merge(fact):
    for name in fact.methods:
        model = mlp()
        assert getattr(peft.get_peft_model(model, config()), name)() is model
        assert not adapted(model) and not trainable(model)


@on_one_rank
def test_merge__fails_on_partitioned_weights(fact):
    llama().save_pretrained(".")
    _alive = hf.integrations.HfDeepSpeedConfig(zero_config(3))
    wrapper = peft.get_peft_model(hf.LlamaForCausalLM.from_pretrained("."), lora())
    assert all(each.numel() for each in wrapper.parameters() if each.requires_grad)
    with pytest.raises(RuntimeError, match="size"):
        getattr(wrapper, fact.methods[0])()


@pytest.mark.parametrize(
    ("settings", "left"),
    [
        ({}, set()),
        ({"task_type": "SEQ_CLS"}, {"weight", "bias"}),
        ({"bias": "all"}, {"bias"}),
        ({"modules_to_save": ["classifier"]}, {"weight", "bias"}),
        ({"trainable_token_indices": [1]}, set()),
    ],
)
def test_merge__leaves_what_trained_beside_the_adapters(settings, left):
    wrapper = peft.get_peft_model(
        hf.BertForSequenceClassification(bert_config()), peft.LoraConfig(**settings)
    )
    wrapper.bert.embeddings.requires_grad_(True)
    merged = wrapper.merge_and_unload()
    assert trainable(merged.classifier) == left and trainable(merged.bert.embeddings.LayerNorm)


def test_prompt_configs(fact):
    """The prompt is a part of the first block's input, which so requires grad."""
    for name, cls in called(fact).items():
        sizes = {"encoder_hidden_size": 8} if "Encoder" in name else {}
        wrapper = peft.get_peft_model(llama(), cls(task_type="CAUSAL_LM", num_virtual_tokens=2, **sizes))
        assert first_input_requires_grad(wrapper), name


def test_lora_config__can_train_the_inputs(fact):
    for role, value in {"saved": ["embed_tokens"], "targets": ["embed_tokens"], "tokens": [3]}.items():
        assert first_input_requires_grad(
            peft.get_peft_model(llama(), peft.LoraConfig(**{keyword(fact, role): value}))
        )
    assert not first_input_requires_grad(
        peft.get_peft_model(llama(), peft.LoraConfig(modules_to_save=["lm_head"]))
    )


def first_input_requires_grad(wrapper):
    return wrapper(input_ids=IDS, output_hidden_states=True).hidden_states[0].requires_grad


def test_load_adapter__is_frozen_whatever_its_configuration(tmp_path):
    save_adapter(peft.PeftModelForCausalLM, tmp_path)
    assert not trainable(peft.PeftModel.from_pretrained(llama(), tmp_path / "adapter", config=lora()))


def test_bookkeeping(fact):
    wrapper = peft.get_peft_model(mlp(), config())
    wrapper(torch.ones(4)).backward()
    before = training_state(wrapper)
    for name in fact.methods:
        assert all(isinstance(each, int) for each in getattr(wrapper, name)() or ()), name
        assert training_state(wrapper) == before, name


def test_base_model(fact):
    model = mlp()
    wrapper = peft.get_peft_model(model, config())
    for name in fact.attributes:
        assert list(map(id, getattr(wrapper, name).parameters())) == list(map(id, model.parameters()))
    assert wrapper.base_model.model is model


def test_lora_config__raises_only_if_nothing_at_all_is_targeted(fact):
    targets, saved, weights = (keyword(fact, role) for role in ("targets", "saved", "weights"))
    with pytest.raises(ValueError, match="not found"):
        peft.get_peft_model(mlp(), peft.LoraConfig(**{targets: ["absent"]}))
    assert trainable(
        peft.get_peft_model(mlp(), peft.LoraConfig(**{targets: ["0", "absent"], saved: ["none"]}))
    )
    with pytest.warns(RuntimeWarning, match="no module was matched"):
        peft.get_peft_model(mlp(), peft.LoraConfig(**{targets: ["absent"], weights: ["0.weight"]}))


@on_one_rank
def test_gather(fact):
    config = zero_config(3)
    _in_use = hf.integrations.HfDeepSpeedConfig(config)  # transformers keeps only a weak reference
    with deepspeed.zero.Init(config_dict_or_path=config):
        layer = nn.Linear(4, 4)
    for gather in called(fact).values():
        with gather(layer.weight):
            layer.weight.data.zero_()
        assert layer.weight.numel() == 0
        with gather(layer.weight, None):
            assert torch.equal(layer.weight, torch.zeros(4, 4))
