"""Every fact has its test, and every name in it exists. The other files test what the names do."""

import argparse
import ast
import logging
from dataclasses import replace

import accelerate
import deepspeed
import diffusers
import lightning
import peft
import pytest
import torch
import transformers as hf
import trl
from facts.layout import files_for, needs_second_environment
from facts.names import check_methods, check_patterns, check_roles, label, parameter_names, role_slips
from facts.support import bert_config, llama, mlp, on_one_rank, settings, tokenizer, whisper, zero_config
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.tensorboard import SummaryWriter

from gradlint.core import facts

TESTED_BY_NAME = (
    "part",
    "inner-name",
    "token-embeddings",
    "token-head",
    "avoids-inference-mode",
)  # in their own tests


def each_fact_with(*fields):
    here = [fact for fact in facts.every() if not needs_second_environment(fact)]
    chosen = [fact for fact in here if any(getattr(fact, field) for field in fields)]
    return pytest.mark.parametrize("fact", chosen, ids=label)


def owners(library):
    """The classes on which a library's bare method names are found."""
    return {
        "torch": [
            torch.nn.Module,
            torch.Tensor,
            torch.optim.Optimizer,
            torch.amp.GradScaler,
            torch.distributions.Distribution,
            accelerate.Accelerator,
            torch.optim.lr_scheduler.LRScheduler,
            FullyShardedDataParallel,
            SummaryWriter,
        ],
        "transformers": [
            hf.LlamaForCausalLM,
            hf.PreTrainedTokenizerFast,
            hf.HfArgumentParser,
            hf.Trainer,
            hf.integrations.HfDeepSpeedConfig,
        ],
        "accelerate": [accelerate.Accelerator],
        "lightning": [lightning.LightningModule, lightning.Trainer],
        "peft": [peft.PeftModel, peft.LoraModel, hf.PreTrainedModel],
        "deepspeed": [deepspeed.DeepSpeedEngine],
        "diffusers": [diffusers.ModelMixin, diffusers.UNet2DConditionModel],
        "fabric": [lightning.Fabric],
        "argparse": [argparse.ArgumentParser],
        "logging": [logging.Logger],
        "trl": [trl.TrlParser],
    }.get(library, [])


@pytest.mark.parametrize("fact", facts.every(), ids=label)
def test_has_a_test(fact):
    defined = {
        getattr(node, "name", "") for path in files_for(fact) for node in ast.parse(path.read_text()).body
    }
    assert f"test_{fact.id.replace('-', '_')}" in defined


@each_fact_with("calls")
def test_every_pattern_names_something(fact):
    check_patterns(fact)


@each_fact_with("methods")
def test_methods_exist(fact):
    check_methods(fact, owners(fact.library))


@each_fact_with("calls", "methods")
def test_roles_agree_with_signatures(fact):
    check_roles(fact, owners(fact.library))


@each_fact_with("operations")
def test_operations_exist(fact):
    assert not [name for name in fact.operations if not (hasattr(torch, name) or hasattr(torch.Tensor, name))]


@each_fact_with("keywords")
def test_keywords_exist(fact):
    if fact.versions:  # they tell an old release, so the newest must refuse them
        assert set(fact.keywords).isdisjoint(parameter_names(hf.Trainer.__init__))
        return
    known = {*parameter_names(hf.GenerationMixin.generate), *vars(hf.GenerationConfig())}
    if fact.kind == "forward":
        known = parameter_names(hf.T5ForConditionalGeneration.forward)
    assert set(fact.keywords) <= set(known)


@on_one_rank
def test_attributes_exist():
    trainer = hf.Trainer(llama(), settings(), processing_class=tokenizer())
    with deepspeed.zero.Init():
        partitioned = torch.nn.Linear(2, 2).weight
    specimens = {
        "torch": [torch, mlp()[0], torch.nn.DataParallel(mlp()), torch.compile(mlp(), backend="eager")],
        "transformers": [
            trainer,
            trainer.args,
            trainer.model,
            hf.modeling_outputs.Seq2SeqLMOutput,
            hf.modeling_outputs.BaseModelOutputWithPooling,
            hf.BertModel(bert_config()),
            whisper().model,
            hf.generation.GenerateBeamDecoderOnlyOutput,
        ],
        "peft": [
            peft.TaskType,
            peft.LoraConfig(),
            tokenizer(),
            peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0"])),
        ],
        "accelerate": [trainer.accelerator, accelerate.DeepSpeedPlugin(), accelerate.DistributedType],
        "fabric": [lightning.Fabric(accelerator="cpu", devices=1)],
        "lightning": [lightning.Trainer(logger=False)],
        "deepspeed": [partitioned, deepspeed.initialize(model=mlp(), config=zero_config(0))[0]],
    }
    for fact in facts.every():
        if fact.kind in TESTED_BY_NAME or fact.id == "rank-variables":
            continue
        for name in fact.attributes:
            assert any(hasattr(each, name) for each in specimens[fact.library]), (fact.id, name)


@pytest.mark.parametrize(
    ("roles", "slip"),
    [
        ({"recurse": ["recurse"]}, "lacks the position 0"),
        ({"recurse": [0, 1, "recurs"]}, "nothing takes `recurs`"),
        ({"recurse": [0, "remove_duplicate"]}, "where `recurse` stands"),
        ({}, "`recurse` plays a role in a fact like this one"),
    ],
)
def test_a_slip_in_the_roles_is_found(roles, slip):
    fact = replace(facts.for_method("parameters"), roles=roles)
    assert slip in "\n".join(role_slips(fact, owners("torch")))
