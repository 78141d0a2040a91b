"""Every fact has its test, and every name in it exists. The other files test what the names do."""

import ast
import inspect
from fnmatch import fnmatchcase
from pathlib import Path

import accelerate
import deepspeed
import lightning
import peft
import pytest
import torch
import transformers as hf
import trl
from facts.support import called, llama, mlp, on_one_rank, settings, tokenizer

from gradlint.core import facts


def each_fact_with(field):
    chosen = [fact for fact in facts.every() if getattr(fact, field)]
    return pytest.mark.parametrize("fact", chosen, ids=lambda fact: f"{fact.library}-{fact.id}")


def owners(library):
    """The classes on which a library's bare method names are found."""
    return {
        "torch": [torch.nn.Module, torch.Tensor, accelerate.Accelerator],
        "transformers": [hf.LlamaForCausalLM, hf.PreTrainedTokenizerFast, hf.HfArgumentParser, hf.Trainer],
        "accelerate": [accelerate.Accelerator],
        "lightning": [lightning.LightningModule, lightning.Trainer],
        "trl": [trl.TrlParser],
    }.get(library, [])


def methods(fact):
    pairs = [(cls, name) for cls in owners(fact.library) for name in fact.methods if hasattr(cls, name)]
    return {f"{cls.__name__}.{name}": getattr(cls, name) for cls, name in pairs}


def parameter_names(function):
    if isinstance(function, type):  # a tensor class takes its arguments in `__new__`
        function = function.__new__ if issubclass(function, torch.Tensor) else function.__init__
    try:
        names = inspect.signature(function).parameters
    except ValueError:
        return []
    return [name for name in names if name not in ("self", "cls")]


@each_fact_with("id")
def test_has_a_test(fact):
    module = ast.parse(Path(__file__).with_name(f"test_{fact.library}.py").read_text())
    assert f"test_{fact.id.replace('-', '_')}" in {getattr(node, "name", "") for node in module.body}


@each_fact_with("calls")
def test_every_pattern_names_something(fact):
    names = called(fact)
    assert not [each for each in fact.calls if not any(fnmatchcase(name, each) for name in names)]


@each_fact_with("methods")
def test_methods_exist(fact):
    assert {name.partition(".")[2] for name in methods(fact)} == set(fact.methods)


@each_fact_with("operations")
def test_operations_exist(fact):
    assert not [name for name in fact.operations if not (hasattr(torch, name) or hasattr(torch.Tensor, name))]


@each_fact_with("keywords")
def test_keywords_exist(fact):
    known = {*parameter_names(hf.GenerationMixin.generate), *vars(hf.GenerationConfig())}
    if fact.effect == "forward":
        known = parameter_names(hf.T5ForConditionalGeneration.forward)
    assert set(fact.keywords) <= set(known)


@each_fact_with("roles")
def test_roles_agree_with_signatures(fact):
    signatures = {name: parameter_names(each) for name, each in (called(fact) | methods(fact)).items()}
    if fact.effect == "loss-module":  # the roles are those of the module's call
        signatures = {name: parameter_names(cls.forward) for name, cls in called(fact).items()}
    for places in fact.roles.values():
        keywords = {place for place in places if isinstance(place, str)}
        assert keywords <= {keyword for names in signatures.values() for keyword in names}
        for position in set(places) - keywords:
            at = {
                name: [n for n, k in enumerate(names) if k in keywords] for name, names in signatures.items()
            }
            assert not {name: found for name, found in at.items() if found and position not in found}


@on_one_rank
def test_attributes_exist():
    trainer = hf.Trainer(llama(), settings(), processing_class=tokenizer())
    with deepspeed.zero.Init():
        partitioned = torch.nn.Linear(2, 2).weight
    specimens = {
        "torch": [mlp()[0], torch.nn.DataParallel(mlp()), torch.compile(mlp(), backend="eager")],
        "transformers": [
            trainer,
            trainer.args,
            trainer.model,
            hf.modeling_outputs.Seq2SeqLMOutput,
            hf.modeling_outputs.BaseModelOutput,
            hf.generation.GenerateBeamDecoderOnlyOutput,
        ],
        "peft": [peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0"]))],
        "accelerate": [trainer.accelerator, accelerate.DeepSpeedPlugin(), accelerate.DistributedType],
        "deepspeed": [partitioned],
    }
    for fact in facts.every():
        for name in fact.attributes:
            assert any(hasattr(each, name) for each in specimens[fact.library]), (fact.id, name)
