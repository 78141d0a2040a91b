"""Trainer, its arguments and its callbacks."""

import gc
from pathlib import Path

import pytest
import torch
import transformers as hf
from facts.checkpointing import is_reentrant, recomputes
from facts.support import (
    IDS,
    called,
    is_partitioned,
    keyword,
    live,
    llama,
    loads_partitioned,
    member_names,
    on_one_rank,
    reaches,
    settings,
    zero_config,
)
from torch import nn

from gradlint.core import facts

EXAMPLES = [{"input_ids": IDS[0], "labels": IDS[0]}] * 2


def trainer(cls=hf.Trainer, args=None, **keywords):
    return cls(llama(), args or settings(), train_dataset=EXAMPLES, **keywords)


def train_and_find_changes(trainer):
    before = {name: each.clone() for name, each in trainer.model.named_parameters()}
    trainer.train()
    return {name for name, each in trainer.model.named_parameters() if not torch.equal(each, before[name])}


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
def test_zero3_method(fact):
    for stage in (2, 3):
        config = settings(deepspeed=zero_config(stage)).hf_deepspeed_config
        assert {getattr(config, name)() for name in fact.methods} == {stage == 3}


@on_one_rank
def test_unset_deepspeed_config(fact):
    llama().save_pretrained(".")
    for unset in called(fact).values():
        _alive = settings(deepspeed=zero_config(3))
        assert loads_partitioned()
        unset()
        assert not loads_partitioned()


@on_one_rank
def test_trainer__makes_its_model(fact):
    model = llama()
    assert hf.Trainer(args=settings(), **{keyword(fact, "maker"): lambda: model}).model is model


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
def test_checkpoints(fact):
    built = trainer()
    built.train()
    built.model.model.requires_grad_(False)
    for name in set(fact.methods) - {"push_to_hub"}:  # that one needs the network
        built.args.output_dir = name
        getattr(built, name)(*((built.model, None) if name == "_save_checkpoint" else (name,)))
        assert list(Path(name).rglob("*.safetensors")), name
        assert sum(each.requires_grad for each in built.model.parameters()) == 1, name


def gradients_in_hooks(fact, stage):
    """For each hook: whether the model has a `.grad` there, and whether it has been stepped."""
    seen = {}

    def recorder(name):
        def hook(self, args, state, control, model, **_):
            assert model is built.model
            seen[name] = model.lm_head.weight.grad is not None, not torch.equal(model.lm_head.weight, before)

        return hook

    callback = type("Callback", (hf.TrainerCallback,), {name: recorder(name) for name in member_names(fact)})
    config = None if stage is None else zero_config(stage, train_micro_batch_size_per_gpu="auto")
    built = trainer(args=settings(deepspeed=config), callbacks=[callback()])
    before = built.model.lm_head.weight.detach().clone()
    built.train()
    return [seen[name] for name in member_names(fact)]


@on_one_rank
@pytest.mark.parametrize("stage", [None, 0, 2])
def test_callback_before_step(fact, stage):
    """DeepSpeed has stepped and cleared already, inside `backward`."""
    assert set(gradients_in_hooks(fact, stage)) == {(True, False) if stage is None else (False, True)}


@on_one_rank
@pytest.mark.parametrize("stage", [None, 0, 2])
def test_callback_before_zero_grad(fact, stage):
    assert set(gradients_in_hooks(fact, stage)) == {(stage is None, True)}


@on_one_rank
def test_callback_before_forward(fact):
    assert set(gradients_in_hooks(fact, None)) == {(False, False)}


@on_one_rank
@pytest.mark.parametrize("stage", [None, 0, 2])
def test_callbacks(fact, stage):
    assert set(gradients_in_hooks(fact, stage)) == {(False, True)}


@on_one_rank
def test_training_arguments__switch_checkpointing_on(fact):
    """Not at once, but when training starts."""
    for cls in called(fact).values():
        for flag, options in zip(
            fact.roles["checkpointing"], fact.roles["checkpointing-settings"], strict=True
        ):
            assert not getattr(settings(cls), flag)
            built = trainer(args=settings(cls, **{flag: True, options: {"use_reentrant": True}}))
            assert not recomputes(built.model)
            built.train()
            assert recomputes(built.model) and is_reentrant(built.model)


@on_one_rank
def test_trainer__steps_a_given_optimizer(fact):
    model = llama()
    given = {keyword(fact, "optimizers"): (torch.optim.SGD([model.lm_head.weight], lr=1.0), None)}
    built = hf.Trainer(model, settings(), train_dataset=EXAMPLES, **given)
    assert train_and_find_changes(built) == {"lm_head.weight"}


def test_trainer__optimizes_the_model_alone():
    trainer = hf.Trainer(llama(), settings())
    trainer.projection = torch.nn.Linear(2, 2)
    held = {each for group in trainer.create_optimizer().param_groups for each in group["params"]}
    assert held == set(trainer.model.parameters())
