import deepspeed
import peft
import pytest
import torch
import transformers as hf
from facts.checkpointing import REENTRANT, is_reentrant, learning_parts, learns, lora, recomputes
from facts.support import (
    IDS,
    bert_config,
    called,
    check_schedule,
    check_warm_up,
    half_trained,
    is_installed,
    is_module_class,
    is_partitioned,
    keyword,
    live,
    llama,
    needed,
    on_one_rank,
    reaches,
    resolve,
    t5,
    tokenizer,
    trainable,
    training_state,
    whisper,
    with_gradient,
    zero_config,
)
from safetensors.torch import load_file
from torch import nn

DETAILED = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 2}


def test_generate(fact):
    model = llama().train()
    for name in fact.methods:
        output = getattr(model, name)(IDS, **DETAILED, output_logits=True, output_hidden_states=True)
        tensors = (output.sequences, *output.scores, *output.logits, *output.hidden_states[0])
        assert not any(each.requires_grad for each in tensors)
    assert model(IDS).logits.requires_grad


def test_model_outputs(fact):
    """Each is a float tensor, with a graph after a forward pass and without one after `generate`."""
    model = llama()
    model.set_attn_implementation("eager")
    everything = {"output_hidden_states": True, "output_attentions": True}
    forward = {
        **hf.BertModel(bert_config())(IDS),
        **model(IDS, labels=IDS, **everything),
        **model.model(IDS),
        **t5()(IDS, labels=IDS, **everything),
    }
    generated = model.generate(IDS, **DETAILED, num_beams=2)
    for name in fact.attributes:
        value = forward[name] if name in forward else generated[name]
        tensor = value[-1] if isinstance(value, tuple) else value
        assert tensor.is_floating_point(), name
        assert tensor.requires_grad == (name in forward), name
    assert forward["loss"].ndim == 0


def test_forward_keywords(fact):
    model = t5()
    values = {"inputs_embeds": torch.ones(1, 4, 8), "attention_mask": torch.ones_like(IDS)}
    for name in fact.keywords:
        inputs = {"decoder_input_ids": IDS} | ({} if name == "inputs_embeds" else {"input_ids": IDS})
        assert reaches(model(**inputs | {name: values.get(name, IDS)}).logits, model.lm_head.weight), name


def test_transition_scores(fact):
    model = llama()
    output = model.generate(IDS, **DETAILED)
    scores = tuple(live(1, 8) for _ in output.scores)
    for name in fact.methods:
        assert not getattr(model, name)(output.sequences, output.scores).requires_grad
        assert reaches(getattr(model, name)(output.sequences, scores), scores[0])


def test_decode(fact):
    assert isinstance(tokenizer().decode(IDS[0]), str)
    for name in fact.methods:
        assert [type(each) for each in getattr(tokenizer(), name)(IDS)] == [str]
    owners = {name: getattr(hf, name.split(".")[-2], None) for name in called(fact)}
    assert not [name for name, owner in owners.items() if is_module_class(owner)]


def test_configuration(fact):
    for name in fact.attributes:
        assert isinstance(getattr(llama(), name), hf.PreTrainedConfig)


def test_accessors(fact):
    model = t5()
    for name in fact.methods:
        assert getattr(model, name)() in list(model.modules())[1:], name


@on_one_rank
def test_load_model():
    llama().save_pretrained(".")
    config = hf.AutoConfig.from_pretrained(".")

    def load():
        loaders = (hf.LlamaModel, hf.LlamaForCausalLM, hf.AutoModel, hf.AutoModelForCausalLM)
        return [*(cls.from_pretrained(".") for cls in loaders), hf.AutoModelForCausalLM.from_config(config)]

    assert all(each.requires_grad and each.numel() for model in load() for each in model.parameters())
    _alive = hf.integrations.HfDeepSpeedConfig(zero_config(3))
    assert all(map(is_partitioned, load()))
    assert not is_partitioned(hf.LlamaForCausalLM(config))


@on_one_rank
def test_load_model__leaves_a_quantized_one_whole(fact):
    llama().save_pretrained(".")
    _alive = hf.integrations.HfDeepSpeedConfig(zero_config(3))
    quantizer = {keyword(fact, "quantizes"): hf.BitsAndBytesConfig(load_in_8bit=True)}
    assert hf.LlamaForCausalLM.from_pretrained(".", **quantizer).get_input_embeddings().weight.numel()


def test_adds_tokens(fact):
    for name, given in zip(fact.methods, (["new"], {"bos_token": "new"}), strict=True):
        size = len(grown := tokenizer())
        getattr(grown, name)(given)
        assert len(grown) == size + 1, name


def is_model_class(value):
    return is_module_class(value) or issubclass(value, hf.models.auto.auto_factory._BaseAutoModelClass)


def test_load_model__covers_only_models(fact):
    assert not [name for name, method in called(fact).items() if not is_model_class(method.__self__)]


def test_models(fact):
    model = llama()
    assert reaches(model(IDS).logits, model.lm_head.weight)
    assert not [name for name, cls in called(fact).items() if not is_model_class(cls)]


def test_output_classes(fact):
    loss = live(1)
    output = hf.modeling_outputs.CausalLMOutputWithPast(loss=loss, logits=live())
    assert output.loss is output["loss"] is output[0] is loss
    records = (hf.utils.ModelOutput, tuple)
    assert not [name for name, cls in called(fact).items() if not issubclass(cls, records)]


def test_load_model__with_a_new_head_or_no_pooler(fact, tmp_path):
    hf.BertModel(bert_config()).save_pretrained(tmp_path)
    head, optional = keyword(fact, "head"), keyword(fact, "optional")
    first, second = (
        hf.AutoModelForSequenceClassification.from_pretrained(tmp_path, **{head: 3}) for _ in range(2)
    )
    assert first.classifier.out_features == 3
    assert not torch.equal(first.classifier.weight, second.classifier.weight)
    assert hf.AutoModel.from_pretrained(tmp_path, **{optional: False}).pooler is None


def test_models_with_a_pooler(fact):
    """The pooler is there unless it is declined, and `last_hidden_state` does not depend on it."""
    child, output_name = fact.attributes
    for name, cls in called(fact).items():
        config = bert_config(cls.config_class, image_size=4, patch_size=2)
        model = cls(config)
        output = model(torch.ones(1, 3, 4, 4) if "ViT" in name else IDS)
        assert reaches(output[output_name], getattr(model, child).dense.weight), name
        output.last_hidden_state.sum().backward()
        assert {each.partition(".")[0] for each in trainable(model) - with_gradient(model)} == {child}, name
        assert getattr(cls(config, False), child) is None, name


def test_speech_models(fact):
    """Checkpointing hooks no input. In transformers 5, `enable_input_require_grads` hooks both halves."""
    for name, cls in called(fact).items():
        model = peft.get_peft_model(whisper(cls), lora())
        takes_tokens = {
            path.split(".")[-2] for path, _ in model.named_modules() if path.endswith("embed_tokens")
        }
        assert takes_tokens == set(fact.attributes), name
        model.activation_checkpointing_enable(REENTRANT)
        assert not learning_parts(model), name
        model.enable_input_require_grads()
        assert learning_parts(model) == {"encoder", "decoder"}, name


@on_one_rank
def test_save_pretrained(fact):
    """It writes the weights as they are, which under ZeRO-3 is empty, unless it is given others."""
    whole, partitioned = llama(), llama()
    deepspeed.zero.Init(partitioned)
    for name in fact.methods:
        given = {keyword(fact, "state"): whole.state_dict()}
        for model, keywords, size in ((whole, {}, 64), (partitioned, {}, 0), (partitioned, given, 64)):
            getattr(model, name)(name, **keywords)
            saved = load_file(f"{name}/model.safetensors")
            assert saved.get("lm_head.weight", torch.empty(0)).numel() == size


def test_resize(fact):
    """An untied head becomes a new parameter. The input embedding keeps its own, with new data."""
    for name in fact.methods:
        model = llama()
        embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
        assert getattr(model, name)(10, mean_resizing=False) is model.get_input_embeddings()
        assert model.get_input_embeddings().weight is embedding and len(embedding) == 10
        assert model.lm_head.weight is not head


def test_resize__replaces_nothing_if_the_head_is_tied(fact):
    for name in fact.methods:
        model = hf.LlamaForCausalLM(bert_config(hf.LlamaConfig, tie_word_embeddings=True))
        before = list(model.parameters())
        getattr(model, name)(10, mean_resizing=False)
        assert list(map(id, model.parameters())) == list(map(id, before))


def replaced_by_resizing(model):
    before = list(model.parameters())
    model.resize_token_embeddings(10)
    return {name for name, each in model.named_parameters() if not any(each is old for old in before)}


def test_resize__replaces_nothing_without_a_size(fact):
    model = llama()
    head = model.lm_head.weight
    for name in fact.methods:
        getattr(model, name)()
    assert model.lm_head.weight is head


def test_old_resize(fact):
    """Before release 4.43 the embeddings got a new parameter too."""
    model = hf.LlamaForCausalLM(bert_config(hf.LlamaConfig, tie_word_embeddings=True))
    assert bool(replaced_by_resizing(model)) == is_installed(fact)


def test_models_that_predict_no_tokens(fact):
    assert not [name for name, cls in called(fact).items() if not is_model_class(cls)]
    for auto in (hf.AutoModel, hf.AutoModelForSequenceClassification, hf.AutoModelForTokenClassification):
        assert not replaced_by_resizing(auto.from_config(llama().config)), auto
    assert not replaced_by_resizing(hf.BertModel(bert_config(tie_word_embeddings=False)))


def test_tied_configurations(fact):
    flag = keyword(fact, "tied")
    for name, cls in called(fact).items():
        assert getattr(cls(), flag) == ("ties" in fact.traits), name
        assert [getattr(cls(**{flag: each}), flag) for each in (False, True)] == [False, True], name


def test_untied_configurations(fact):
    test_tied_configurations(fact)


def test_saved_configurations(fact, tmp_path):
    llama().config.save_pretrained(tmp_path)
    for load in called(fact).values():
        for flag in (False, True):
            model = hf.AutoModelForCausalLM.from_config(load(tmp_path, **{keyword(fact, "tied"): flag}))
            assert bool(replaced_by_resizing(model)) != flag


def named_parts(model, fact):
    holders = (model, model.base_model)
    found = {
        name: getattr(each, name) for name in fact.attributes for each in holders[::-1] if hasattr(each, name)
    }
    return {name: part if isinstance(part, nn.Module) else part() for name, part in found.items()}


def check_end(fact, accessor):
    models = llama(), hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2))
    assert {name for model in models for name in named_parts(model, fact)} == set(fact.attributes)
    for model in models:
        assert set(named_parts(model, fact).values()) == {getattr(model, accessor)()}


def test_token_embeddings(fact):
    check_end(fact, "get_input_embeddings")


def test_token_head(fact):
    check_end(fact, "get_output_embeddings")


def test_disable_checkpointing(fact):
    for name in fact.methods:
        model = llama()
        model.activation_checkpointing_enable(REENTRANT)
        getattr(model, name)()
        assert not recomputes(model), name


def test_enable_checkpointing(fact):
    """It is reentrant only on request, and hooks the token embeddings so that adapters still learn."""
    for name in fact.methods:
        for options in (None, REENTRANT):
            model = llama()
            model.add_adapter(lora())
            assert not recomputes(model)
            model.zero_grad()
            getattr(model, name)(options)
            assert learns(model) and recomputes(model), name
            assert is_reentrant(model) == bool(options), name


def test_attach_inputs(fact):
    for name in fact.methods:
        model = llama().requires_grad_(False)
        assert not model(IDS).logits.requires_grad
        getattr(model, name)()
        assert model(IDS).logits.requires_grad and not trainable(model)


def test_pipeline(fact):
    model = llama()
    for build in called(fact).values():
        built = build("text-generation", model=model, tokenizer=tokenizer(), device="cpu")
        assert built.model is model and not isinstance(built, nn.Module)
        assert all(each.requires_grad for each in model.parameters())


def test_pipeline_call(fact):
    """Gradients are off, but it is not inference mode, whose tensors could not be trained on."""
    model, modes = hf.BertModel(bert_config()), []
    model.register_forward_hook(
        lambda *_: modes.append((torch.is_grad_enabled(), torch.is_inference_mode_enabled()))
    )
    built = hf.pipeline("feature-extraction", model=model, tokenizer=tokenizer(), device="cpu")
    assert not built("a", return_tensors=True).requires_grad
    assert modes == [(False, "inference" in fact.traits)]


def test_image_processors(fact):
    """They work on NumPy arrays, so each refuses a picture that has a graph."""
    picture = live(3, 32, 32) / 2
    others = {"trimaps": torch.ones(1, 32, 32), "boxes": [[[0, 0, 8, 8]]]}
    for name in called(fact):
        processor = resolve(name.removesuffix(".__call__"))()
        takes_pairs = "Glue" in name or "LoFTR" in name
        with pytest.raises(RuntimeError, match=r"numpy\(\) on Tensor that requires grad"):
            processor([picture] * 2 if takes_pairs else picture, **needed(processor.preprocess, others))


def test_schedules(fact):
    values = {"name": "constant", "num_warmup_steps": 1, "num_training_steps": 4, "num_decay_steps": 1}
    for name, make in called(fact).items():
        extra = {"min_lr": 0.01} if "min_lr" in name else {"num_stable_steps": 1} if "wsd" in name else {}
        keywords = needed(make, values) | extra
        check_schedule(lambda optimizer, make=make, keywords=keywords: make(optimizer=optimizer, **keywords))


def test_adafactor(fact):
    for cls in called(fact).values():
        model = half_trained()
        before = [each.tolist() for each in model.parameters()]
        cls([model[0].bias, model[1].bias]).step()
        assert [each.tolist() != old for each, old in zip(model.parameters(), before, strict=True)] == [
            0,
            0,
            0,
            1,
        ]


def test_bookkeeping(fact):
    model = llama()
    model.model.requires_grad_(False)
    model(IDS, labels=IDS).loss.backward()
    before = training_state(model)
    for name in fact.methods:
        assert isinstance(getattr(model, name)(), int | None), name
        assert training_state(model) == before, name


def parts(names):
    """For each name, the submodules so named in some common models, with the model of each."""
    clip = hf.CLIPConfig(
        text_config=bert_config(hf.CLIPTextConfig).to_dict(),
        vision_config=bert_config(hf.CLIPVisionConfig).to_dict(),
    )
    models = [
        llama(),
        t5(),
        hf.BertForSequenceClassification(bert_config()),
        hf.RobertaForSequenceClassification(bert_config(hf.RobertaConfig)),
        hf.DistilBertForSequenceClassification(bert_config(hf.DistilBertConfig)),
        hf.GPT2LMHeadModel(bert_config(hf.GPT2Config)),
        hf.CLIPModel(clip),
    ]
    holders = [(model, each) for model in models for each in model.modules()]
    found = {name: [(model, getattr(each, name, None)) for model, each in holders] for name in names}
    return {
        name: [(model, part) for model, part in pairs if isinstance(part, nn.Module)]
        for name, pairs in found.items()
    }


def test_parts(fact):
    for name, found in parts(fact.attributes).items():
        assert found and all(trainable(part) for _, part in found), name


def without_the_first_layer(fact):
    """The parts that do not hold the embeddings which feed their model's blocks."""
    lacking = set()
    for name, found in parts(fact.attributes).items():
        assert found, name
        for model, part in found:
            towers = [model.text_model, model.vision_model] if isinstance(model, hf.CLIPModel) else [model]
            if {each.get_input_embeddings().weight for each in towers}.isdisjoint(part.parameters()):
                lacking.add((model.config.model_type, name))
    return lacking


def test_parts_with_the_first_layer(fact):
    assert not without_the_first_layer(fact)


def test_base_classes(fact):
    """They register nothing, so a subclass has only the layers that its source builds."""
    classes = called(fact)
    for name in ("PreTrainedModel", "BertPreTrainedModel", "LlamaPreTrainedModel", "GPT2PreTrainedModel"):
        cls = classes[f"transformers.{name}"]
        bare = cls((cls.config_class or hf.PreTrainedConfig)())
        assert not [*bare.parameters(), *bare.children()], name


def test_optimizer_of_a_named_schedule(fact):
    check_warm_up(fact)


def test_optimizers_of_schedules(fact):
    check_warm_up(fact)


def test_length_of_a_named_schedule(fact):
    check_warm_up(fact)


def test_lengths_of_schedules(fact):
    check_warm_up(fact)


def test_shifted_labels(fact):
    """`AutoModelForCausalLM` stands for whichever a checkpoint names."""
    sizes = {
        "vocab_size": 8,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "pad_token_id": 0,
    }
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    own = {"GPTNeo": {"attention_types": [[["global"], 1]], "num_layers": 1}, "GPTJ": {"rotary_dim": 2}}
    for name, cls in called(fact).items():
        if cls is not hf.AutoModelForCausalLM:
            model = cls(
                cls.config_class(**sizes, **own.get(cls.__name__.removesuffix("ForCausalLM"), {}))
            ).eval()
            output = model(IDS, labels=IDS)
            assert output.loss.isclose(
                torch.nn.functional.cross_entropy(output.logits[0, :-1], IDS[0, 1:])
            ), name
