"""Tiny models, and the real objects that a fact's globs stand for."""

from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pkgutil import resolve_name

import pytest
import torch
from tokenizers import Tokenizer, models
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainingArguments

from gradlint.core import facts

on_one_rank = pytest.mark.usefixtures("rank")

# Where users import from. A glob is checked against every public name in these.
NAMESPACES = {
    "torch": "torch torch.amp torch.autograd torch.cuda.amp torch.distributed.fsdp torch.linalg"
    " torch.nn torch.nn.functional"
    " torch.nn.modules torch.nn.modules.module torch.nn.parallel torch.nn.quantizable torch.nn.utils"
    " torch.optim torch.optim.lr_scheduler torch.optim.swa_utils torch.utils.data",
    "transformers": "transformers transformers.generation transformers.integrations"
    " transformers.modeling_outputs transformers.models.bert.modeling_bert transformers.trainer_utils",
    "peft": "peft",
    "accelerate": "accelerate accelerate.utils",
    "deepspeed": "deepspeed deepspeed.utils deepspeed.zero",
    "lightning": "lightning lightning.pytorch pytorch_lightning",
    "trl": "trl",
}
IDS = torch.tensor([[3, 4, 5, 6]])


@cache
def public_names(library):
    names = []
    for space in NAMESPACES[library].split():
        module = resolve_name(space)
        # Users import layers that a transformers module leaves out of `__all__`.
        listed = getattr(module, "__all__", dir(module)) if library == "torch" else dir(module)
        names += [f"{space}.{name}" for name in listed if name[0] != "_"]
    return names


def called(fact):
    """The functions, classes and methods to which the linter applies this fact, by qualified name."""
    found = {}
    for pattern in fact.calls:
        member = pattern.rpartition(".")[2]
        names = public_names(fact.library)
        members = (f"{name}.{member}" for name in names if name.rpartition(".")[2][0].isupper())
        for name in (*names, *(members if member.isidentifier() else ()), *[pattern] * ("*" not in pattern)):
            if fnmatchcase(name, pattern) and getattr(facts.for_call(name), "id", None) == fact.id:
                with suppress(AttributeError, ImportError):  # no such method, or a missing optional package
                    found[name] = resolve_name(name)
    return {name: each for name, each in found.items() if callable(each) and not _is_stand_in(each, name)}


def _is_stand_in(value, name):
    """transformers puts a dummy in the place of a class whose optional package is missing."""
    owner = resolve_name(name.rpartition(".")[0])
    return "DummyObject" in (type(value).__name__, type(owner).__name__)


def is_module_class(value):
    return isinstance(value, type) and issubclass(value, nn.Module)


def live(*shape):
    return (torch.rand(shape or (2, 4)) + 0.5).requires_grad_()


def reaches(result, leaf):
    """Whether a gradient flows from the result to the leaf."""
    if not (torch.is_tensor(result) and result.requires_grad):
        return False
    return torch.autograd.grad(result.sum(), leaf, allow_unused=True, retain_graph=True)[0] is not None


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))


def llama():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2, pad_token_id=0))


def tokenizer():
    words = models.WordLevel({word: n for n, word in enumerate("_^$abcde")}, unk_token="_")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="_", eos_token="$")


def settings(cls=TrainingArguments, **keywords):
    """Training arguments for one quiet step."""
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    return cls("out", **{"max_steps": 1, "bf16": False, "optim": "adamw_torch", **quiet, **keywords})


def zero_config(stage, **keywords):
    section = {"stage": stage, "stage3_param_persistence_threshold": 0}
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 1000)  # 2 GB by default
    return {"train_micro_batch_size_per_gpu": 1, "zero_optimization": section | buckets, **keywords}


def is_partitioned(model):
    return all(parameter.numel() == 0 for parameter in model.parameters())


def loads_partitioned():
    """Whether `from_pretrained` now partitions the model that was saved in the working directory."""
    return is_partitioned(LlamaForCausalLM.from_pretrained("."))
