"""Checkpointing before transformers 5: reentrant by default, and with no hook on the inputs."""

import peft
import pytest
import transformers as hf
from facts.checkpointing import is_reentrant, learning_parts, learns, lora, recomputes
from facts.support import IDS, called, llama, settings, whisper
from packaging.specifiers import SpecifierSet

from gradlint.core import facts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_reentrant_by_default(fact):
    assert hf.__version__ in SpecifierSet(fact.versions)
    for options in (None, {"use_reentrant": False}):
        model = llama()
        model.gradient_checkpointing_enable(options)
        assert recomputes(model) and is_reentrant(model) == (options is None)


def test_reentrant_by_default__is_told_by_keywords(fact, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = hf.Trainer(llama(), settings(use_cpu=True), **dict.fromkeys(fact.keywords))
    assert fact.keywords and trainer.processing_class is None


def test_reentrant_by_default__in_the_trainer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, examples = llama(), [{"input_ids": IDS[0], "labels": IDS[0]}]
    hf.Trainer(model, settings(gradient_checkpointing=True, use_cpu=True), train_dataset=examples).train()
    assert is_reentrant(model)


def test_an_adapter_starves_until_the_inputs_are_hooked():
    model = peft.get_peft_model(llama(), lora())
    model.gradient_checkpointing_enable()
    assert not learns(model)
    model.enable_input_require_grads()
    assert learns(model)


def test_peft_hooks_a_model_that_already_checkpoints():
    model = llama()
    model.gradient_checkpointing_enable()
    assert learns(peft.get_peft_model(model, lora()))


def test_with_add_adapter_the_order_is_the_opposite():
    """`add_adapter` hooks nothing, but checkpointing hooks a model that has had it."""
    early, late = llama(), llama()
    early.add_adapter(lora())
    for model in (early, late):
        model.gradient_checkpointing_enable()
    late.add_adapter(lora())
    assert learns(early) and not learns(late)


def test_the_hook_on_the_inputs_does_nothing_for_a_speech_encoder():
    fact = facts.for_call("transformers.WhisperModel")
    for name, cls in called(fact).items():
        model = peft.get_peft_model(whisper(cls), lora())
        model.gradient_checkpointing_enable()
        model.enable_input_require_grads()
        assert learning_parts(model) == set(fact.attributes), name
        model.get_encoder().conv1.register_forward_hook(lambda _, __, output: output.requires_grad_())
        assert learning_parts(model) == {"encoder", "decoder"}, name


def test_load_adapter_is_hooked_like_add_adapter(tmp_path):
    """It is trainable on request, or if it is given a configuration that says so."""
    peft.get_peft_model(llama(), lora()).save_pretrained(tmp_path)
    for keywords in ({"is_trainable": True}, {"peft_config": lora()}):
        model = llama()
        model.load_adapter(str(tmp_path), **keywords)
        model.gradient_checkpointing_enable()
        assert learns(model), keywords
