"""Tiny models, and the real objects that a fact's globs stand for."""

import inspect
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from importlib import import_module, metadata, util

import pytest
import torch
from packaging.specifiers import SpecifierSet
from tokenizers import Tokenizer, models
from torch import nn
from transformers import (
    BertConfig,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    T5Config,
    T5ForConditionalGeneration,
    TrainingArguments,
    WhisperConfig,
    WhisperForConditionalGeneration,
)

from gradlint.core import facts

on_one_rank = pytest.mark.usefixtures("rank")
on_two_ranks = pytest.mark.usefixtures("rank", "second_rank")

# Where users import from. A glob is checked against every public name in these.
NAMESPACES = {
    "torch": "torch torch.amp torch.autograd torch.cpu.amp torch.cuda.amp torch.distributed.fsdp"
    " torch.distributed.nn torch.distributed.nn.functional torch.distributions torch.linalg"
    " torch.nn torch.nn.functional torch.nn.init"
    " torch.nn.modules torch.nn.modules.module torch.nn.parallel torch.nn.quantizable torch.nn.utils"
    " torch.nn.utils.parametrizations torch.optim torch.optim.adam torch.optim.adamw"
    " torch.optim.lr_scheduler torch.optim.optimizer torch.optim.swa_utils torch.utils.data",
    "transformers": "transformers transformers.generation transformers.integrations"
    " transformers.modeling_outputs transformers.models.bert.modeling_bert transformers.trainer_utils",
    "peft": "peft",
    "accelerate": "accelerate accelerate.utils",
    "adapters": "adapters",
    "bitsandbytes": "bitsandbytes.nn bitsandbytes.nn.modules bitsandbytes.optim bitsandbytes.optim.adamw",
    "argparse": "argparse",
    "hydra": "hydra hydra.utils",
    "omegaconf": "omegaconf",
    "deepspeed": "deepspeed deepspeed.utils deepspeed.zero",
    "diffusers": "diffusers diffusers.optimization diffusers.training_utils",
    "fabric": "lightning lightning.fabric lightning_fabric",
    "helpers": "cv2 numpy PIL.Image scipy.special skimage.filters sklearn.metrics",
    "ignite": "ignite.distributed ignite.engine ignite.handlers ignite.handlers.param_scheduler",
    "mlflow": "mlflow mlflow.pytorch",
    "open_clip": "open_clip",
    "timm": "timm.layers timm.loss timm.models timm.models.convnext"
    " timm.models.mlp_mixer timm.models.resnet timm.models.swin_transformer timm.models.vision_transformer"
    " timm.optim timm.optim.optim_factory timm.scheduler timm.utils timm.utils.model",
    "torchao": "torchao torchao.optim torchao.quantization",
    "lightning": "lightning lightning.fabric lightning.pytorch lightning.pytorch.callbacks pytorch_lightning"
    " lightning.pytorch.cli lightning.pytorch.strategies pytorch_lightning.strategies",
    "pytorch_metric_learning": "pytorch_metric_learning.losses",
    "sentence_transformers": "sentence_transformers sentence_transformers.util"
    " sentence_transformers.sentence_transformer.losses",
    "torch_geometric": "torch_geometric.nn",
    "einops": "einops einops.layers.torch",
    "torchmetrics": "torchmetrics torchmetrics.classification torchmetrics.functional"
    " torchmetrics.functional.classification torchmetrics.functional.retrieval"
    " torchmetrics.functional.segmentation torchmetrics.retrieval torchmetrics.segmentation",
    "torchvision": "torchvision.datasets torchvision.models torchvision.transforms"
    " torchvision.transforms.functional torchvision.transforms.v2 torchvision.transforms.v2.functional",
    "trl": "trl",
    "wandb": "wandb",
}
ONLY_IN_THE_NEWEST = ("sentence_transformers.sentence_transformer.losses",)
IDS = torch.tensor([[3, 4, 5, 6]])


@cache
def public_names(library):
    names = []
    for space in NAMESPACES[library].split():
        if space in ONLY_IN_THE_NEWEST and not util.find_spec(space.rpartition(".")[0]):
            continue
        module = resolve(space)
        # Users import layers that a transformers module leaves out of `__all__`.
        listed = getattr(module, "__all__", dir(module)) if library == "torch" else dir(module)
        names += [f"{space}.{name}" for name in listed if name[0] != "_"]
    return names


def resolve(name):
    """An attribute comes before a submodule of the same name, as in `torch.nn.utils.weight_norm`."""
    owner, _, last = name.rpartition(".")
    parent = resolve(owner) if owner else None
    return getattr(parent, last) if owner and hasattr(parent, last) else import_module(name)


def called(fact):
    """The functions, classes and methods to which the linter applies this fact, by qualified name."""
    found = {}
    for pattern in fact.calls:
        member = pattern.rpartition(".")[2]
        names = public_names(fact.library)
        members = (f"{name}.{member}" for name in names if name.rpartition(".")[2][0].isupper())
        for name in (*names, *(members if member.isidentifier() else ()), pattern.replace("*", "")):
            if fnmatchcase(name, pattern) and (
                fact.versions
                or (fact.effect == "property" and fact.covers(name))
                or getattr(facts.for_call(name) or facts.for_helper(name), "id", None) == fact.id
            ):
                with suppress(AttributeError, ImportError):  # no such method, or a missing optional package
                    found[name] = resolve(name)
    return {name: each for name, each in found.items() if callable(each) and not _is_stand_in(each, name)}


def distinct(fact):
    """The same, with one name for each."""
    return {name: each for each, name in {each: name for name, each in called(fact).items()}.items()}


def member_names(fact):
    """The methods that a fact's patterns end in."""
    return [pattern.rpartition(".")[2] for pattern in fact.calls]


def keyword(fact, role):
    """The first keyword of a role."""
    return next(place for place in fact.roles[role] if isinstance(place, str))


def by_position(function, fact, role, value, others):
    """Arguments that end with the role's, at its position; those before it are these others, or defaults."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return [*(others.get(each.name, each.default) for each in parameters[: fact.roles[role][0]]), value]


def is_installed(fact):
    """Whether the release at hand is one for which the fact holds."""
    return SpecifierSet(fact.versions).contains(metadata.version(fact.library), prereleases=True)


def needed(function, values):
    """Those of the values for which the function has a parameter without a default."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: values[p.name] for p in parameters if p.default is p.empty and p.name in values}


def _is_stand_in(value, name):
    """transformers puts a dummy in the place of a class whose optional package is missing."""
    owner = resolve(name.rpartition(".")[0])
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


def trainable(model):
    return {name for name, each in model.named_parameters() if each.requires_grad}


def with_gradient(model):
    return {name for name, each in model.named_parameters() if each.grad is not None}


def training_state(model):
    """All that a call must leave alone if the linter is to ignore it."""
    return [
        (id(each), each.tolist(), each.requires_grad, each.grad is not None and each.grad.tolist())
        for each in model.parameters()
    ], torch.is_grad_enabled()


def half_trained():
    """A model with a frozen layer, and a gradient in the other."""
    model = mlp()
    model[0].requires_grad_(False)
    model(torch.ones(4)).backward()
    return model


def check_schedule(make):
    """A schedule steps no weight and clears no gradient."""
    model = half_trained()
    before = training_state(model)
    schedule = make(torch.optim.SGD(model.parameters(), lr=0.1))
    schedule.step(**needed(schedule.step, {"metrics": 1.0}))
    assert training_state(model) == before, make


def check_warm_up(fact):
    """Each sets the rate of the optimizer that it is given, from nothing, for as many steps as it is told."""
    for name, make in distinct(fact).items():
        optimizer = torch.optim.SGD(mlp().parameters(), lr=1.0)
        settings = needed(make, {"name": "linear"}) | {"num_warmup_steps": 2}
        settings |= (
            {"num_training_steps": 6} if "num_training_steps" in inspect.signature(make).parameters else {}
        )
        settings |= {"min_lr": 0.0} if "min_lr" in name else {}
        schedule, rates = make(optimizer=optimizer, **settings), []
        for _ in range(7):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            schedule.step()
        assert rates[:3] == [0, 0.5, 1], name
        assert "length" not in fact.roles or rates[-1] < 1e-6 < rates[-2], name


def check_optimizer(make):
    """Made of a list of parameters, it steps only those, and clears nothing until it is told to."""
    held, other = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizer = make(list(held.parameters()))
    other(held(torch.ones(4))).backward()
    before = held.weight.tolist(), training_state(other)
    optimizer.step()
    assert held.weight.tolist() != before[0] and held.weight.grad.any(), make
    optimizer.zero_grad()
    assert not with_gradient(held) and training_state(other) == before[1], make


def communicates(function, *arguments):
    """Whether a call takes part in a collective, so that every rank must make it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments)
    return any(event.name.startswith("c10d::") for event in profile.events())


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))


def llama():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2, pad_token_id=0))


def t5():
    sizes = {"vocab_size": 8, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0))


def bert_config(cls=BertConfig, **keywords):
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
    return cls(**sizes, num_hidden_layers=1, num_attention_heads=2, **keywords)


def whisper(cls=WhisperForConditionalGeneration):
    sizes = {"vocab_size": 8, "d_model": 8, "num_mel_bins": 4, "max_source_positions": 2}
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes |= {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in each.items()}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    return cls(WhisperConfig(**sizes, **tokens))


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
