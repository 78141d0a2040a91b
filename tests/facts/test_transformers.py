import gc
from pathlib import Path

import pytest
import torch
import transformers as hf
from facts.support import (
    IDS,
    called,
    is_module_class,
    is_partitioned,
    live,
    llama,
    loads_partitioned,
    on_one_rank,
    reaches,
    settings,
    tokenizer,
    zero_config,
)
from torch import nn

from gradlint.core import facts

EXAMPLES = [{"input_ids": IDS[0], "labels": IDS[0]}] * 2
DETAILED = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 2}


def t5():
    sizes = {"vocab_size": 8, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0))


def trainer(cls=hf.Trainer, args=None, **keywords):
    return cls(llama(), args or settings(), train_dataset=EXAMPLES, **keywords)


def train_and_find_changes(trainer):
    before = {name: each.clone() for name, each in trainer.model.named_parameters()}
    trainer.train()
    return {name for name, each in trainer.model.named_parameters() if not torch.equal(each, before[name])}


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


@on_one_rank
@pytest.mark.parametrize("stage", [2, 3])
def test_training_arguments(fact, stage):
    llama().save_pretrained(".")
    for cls in called(fact).values():
        assert not loads_partitioned()
        args = settings(cls, deepspeed=zero_config(stage))
        assert loads_partitioned() == (stage == 3)
        del args
        hf.integrations.deepspeed.unset_hf_deepspeed_config()


@on_one_rank
def test_parse_arguments(fact):
    llama().save_pretrained(".")
    Path("zero.json").write_text('{"train_batch_size": 1, "zero_optimization": {"stage": 3}}')
    for name in fact.methods:
        _alive = getattr(hf.HfArgumentParser(hf.TrainingArguments), name)(["--deepspeed", "zero.json"])
        assert loads_partitioned()


@on_one_rank
def test_deepspeed_config(fact):
    llama().save_pretrained(".")
    for cls in called(fact).values():
        for stage in (2, 3):
            alive = cls(zero_config(stage))
            assert loads_partitioned() == (stage == 3)
        del alive  # the library holds it only weakly
        gc.collect()
        assert not loads_partitioned()


@on_one_rank
@pytest.mark.parametrize("stage", [None, 2, 3])
def test_deepspeed_queries(fact, stage):
    config = stage and zero_config(stage, train_micro_batch_size_per_gpu="auto")
    built = trainer(args=settings(deepspeed=config))
    built.train()
    assert {bool(getattr(built, name)) for name in fact.attributes} == {bool(stage)}
    assert is_partitioned(built.model) == (stage == 3)


@on_one_rank
@pytest.mark.parametrize("stage", [None, 2, 3])
def test_zero3_query(fact, stage):
    _alive = settings(deepspeed=stage and zero_config(stage))
    assert {query() for query in called(fact).values()} == {stage == 3}


@on_one_rank
def test_trainer(fact):
    for cls in called(fact).values():
        model, args = llama(), settings(hf.Seq2SeqTrainingArguments)
        built = cls(model, args)
        assert built.model is built.model_wrapped is model
        assert built.args is args
    built = trainer(compute_loss_func=lambda *_, **__: built.model.lm_head.weight.sum())
    assert train_and_find_changes(built) == {"lm_head.weight"}


@on_one_rank
def test_trainer_train():
    built = trainer()
    built.model.model.requires_grad_(False)
    assert train_and_find_changes(built) == {"lm_head.weight"}


@on_one_rank
def test_trainer_training_step():
    seen = []

    class Custom(hf.Trainer):
        def training_step(self, model, inputs, *rest):
            assert model is self.model and "input_ids" in inputs
            assert model.lm_head.weight.grad is None
            seen.append(super().training_step(model, inputs, *rest))
            assert model.lm_head.weight.grad is not None
            return seen[-1]

    trainer(Custom).train()
    assert [loss.requires_grad for loss in seen] == [False]


@on_one_rank
def test_trainer_compute_loss():
    class Custom(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
            assert loss.requires_grad and torch.equal(loss, outputs.loss)
            return loss.detach() + model.lm_head.weight.sum()

    assert train_and_find_changes(trainer(Custom)) == {"lm_head.weight"}


@on_one_rank
@pytest.mark.parametrize("form", ["dict", "tuple"])
def test_trainer_takes_the_loss_by_key_or_first(form):
    class Model(nn.Linear):
        def forward(self, input_ids, labels):
            loss, other = self.bias.sum(), self.weight.sum()
            return {"logits": other, "loss": loss} if form == "dict" else (loss, other)

    assert train_and_find_changes(hf.Trainer(Model(1, 1), settings(), train_dataset=EXAMPLES)) == {"bias"}


@on_one_rank
def test_trainer_prepare_inputs(fact):
    x = live()
    for prepare in called(fact).values():
        inputs = prepare(trainer(), {"live": x, "cut": x.detach()})
        assert reaches(inputs["live"], x) and not inputs["cut"].requires_grad


@on_one_rank
def test_an_overridden_prediction_step_has_gradients_on():
    """Gradients go off inside Trainer's own `prediction_step`, not around an override."""
    modes = []

    class Custom(hf.Trainer):
        def prediction_step(self, *arguments, **keywords):
            modes.append(torch.is_grad_enabled())
            return super().prediction_step(*arguments, **keywords)

    trainer(Custom).evaluate(EXAMPLES)
    assert modes == [True]
    assert getattr(facts.for_call("transformers.Trainer.prediction_step"), "effect", "") != "evaluation-hook"


@on_one_rank
def test_add_callback():
    seen = []

    class Callback(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            seen.append(self)

    given, added = Callback(), Callback()
    built = trainer(callbacks=[given])
    built.add_callback(added)
    built.train()
    assert seen == [given, added]


@on_one_rank
@pytest.mark.parametrize("stage", [None, 0, 2])
def test_callbacks(fact, stage):
    """Each is given the model after a backward pass; only those around the step may see a `.grad`."""
    has_grad, hooks = {}, {pattern.rpartition(".")[2] for pattern in fact.calls}

    def recorder(name):
        def hook(self, args, state, control, model, **_):
            assert model is built.model
            has_grad[name] = model.lm_head.weight.grad is not None

        return hook

    callback = type("Callback", (hf.TrainerCallback,), {name: recorder(name) for name in hooks})
    config = None if stage is None else zero_config(stage, train_micro_batch_size_per_gpu="auto")
    built = trainer(args=settings(deepspeed=config), callbacks=[callback()])
    built.train()
    assert has_grad == {name: stage is None and "optimizer_step" in name for name in hooks}, has_grad


@on_one_rank
def test_checkpoints(fact):
    built = trainer()
    built.train()
    built.model.model.requires_grad_(False)
    for name in set(fact.methods) - {"push_to_hub"}:  # that one needs the network
        built.args.output_dir = name
        owner = built if hasattr(built, name) else built.model
        getattr(owner, name)(*((built.model, None) if name == "_save_checkpoint" else (name,)))
        assert list(Path(name).rglob("*.safetensors")), name
        assert sum(each.requires_grad for each in built.model.parameters()) == 1, name
