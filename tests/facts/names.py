"""Checks of a fact's names against the real library, for both environments."""

import inspect
from fnmatch import fnmatchcase

import torch
from facts.support import called

from gradlint.core import facts

COUNTED = 6  # nobody gives a later argument by position, and releases move those about
BY_VALUE = {"reduction"}  # roles that the linter finds at any position
# Keywords that no signature shows. A test of the fact's behaviour passes each.
UNSIGNED = {
    "timm-create-model": {"features_only", "num_classes"},
    "ignite-load": {"strict"},
    "lightning-fsdp-strategy": {"use_orig_params"},
    "peft-add-adapter": {"set_active"},  # that of adapters, in the second environment
    "torch-recurrent-dropout": {"dropout"},
    "torch-variable": {"requires_grad"},
    "transformers-load-model": {
        "quantization_config",
        "add_pooling_layer",
        "num_labels",
        "trust_remote_code",
    },
    "transformers-saved-configurations": {"tie_word_embeddings"},
}
# Methods that share a name, and take something else at a role's position.
UNLIKE = {
    ("torch-sharded-clip", "limit"): {"Accelerator.clip_grad_norm_"},  # it has a fact of its own
    ("torch-backward", "loss"): {"Tensor.backward"},  # the linter takes the receiver
    ("peft-load-another-adapter", "trainable"): {"PeftModel.load_adapter"},  # it asks a wrapper for neither
    ("peft-load-another-adapter", "config"): {"PeftModel.load_adapter"},
    ("peft-add-adapter", "name"): {"PreTrainedModel.add_adapter"},  # told apart by the first argument's type
    ("peft-add-adapter", "config"): {"PreTrainedModel.add_adapter"},
    ("peft-add-adapter", "active"): {"PeftModel.add_adapter"},  # the position is that of adapters
    ("transformers-save-pretrained", "state"): {"TokenizersBackend.save_pretrained"},  # it has no weights
    ("trl-trainers", "callbacks"): {"trl.AsyncGRPOTrainer"},  # the others take them later
}
# Flags of like facts that change nothing here.
UNHEEDED = {
    "peft-load-another-adapter": {"model_id"},  # only a first adapter is held against a new one
    "lightning-fabric-setup": {"module"},  # the optimizers after it can only be given by position
    "timm-losses": {"target"},  # not class labels
    "torch-collectives": {"tensor"},  # they gather none
    "torch-functions": {"inplace"},  # any operation is asked for this keyword
    "torch-losses": {"target"},  # not class labels
    "torch-loss-modules": {"target"},
    "torch-modules": {"affine", "elementwise_affine", "_weight", "_freeze"},  # not taken to have weights
    "torch-sharded-clip": {"parameters"},  # only an accelerator's takes them
    "torch-stateless-modules": {"inplace"},  # alpha dropout takes it, and ignores it
    "transformers-models": {"add_pooling_layer"},  # not taken to have a pooler
}


def label(fact):
    return f"{fact.library}-{fact.id}"


def methods(fact, owners):
    pairs = [(cls, name) for cls in owners for name in fact.methods if hasattr(cls, name)]
    return {f"{cls.__name__}.{name}": getattr(cls, name) for cls, name in pairs}


def parameters(function):
    if isinstance(function, type):  # a tensor class takes its arguments in `__new__`
        function = function.__new__ if issubclass(function, torch.Tensor) else function.__init__
    try:
        listed = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [each for each in listed if each.name not in ("self", "cls")]


def parameter_names(function):
    return [each.name for each in parameters(function)]


def check_patterns(fact):
    names = called(fact)
    empty = [each for each in fact.calls if not any(fnmatchcase(name, each) for name in names)]
    assert not empty, empty


def check_methods(fact, owners):
    missing = set(fact.methods) - {name.partition(".")[2] for name in methods(fact, owners)}
    assert not missing, missing


def signatures(fact, owners):
    """By callable, its parameters. Those of a loss module are its constructor's and then its call's."""
    found = {name: parameters(each) for name, each in (called(fact) | methods(fact, owners)).items()}
    if fact.kind == "loss-module":
        for name, cls in called(fact).items():
            settings = [each.replace(kind=each.KEYWORD_ONLY) for each in found[name]]
            found[name] = [*parameters(cls.forward), *settings]
    return found


def role_slips(fact, owners):
    """Each way in which the fact's roles differ from the real signatures."""
    known = signatures(fact, owners)
    names = {each.name for listed in known.values() for each in listed}
    for role, places in fact.roles.items():
        keywords = {place for place in places if isinstance(place, str)}
        for keyword in keywords - names - UNSIGNED.get(label(fact), set()):
            yield f"nothing takes `{keyword}`"
        for name, listed in known.items():
            if name not in UNLIKE.get((label(fact), role), ()):
                yield from (f"{name}: {slip}" for slip in _position_slips(role, places, listed))
    alike = (each for each in facts.with_effect(fact.meaning) if each.library == fact.library)
    flags = {place for each in alike for places in each.roles.values() for place in places} & names
    heeded = {place for places in fact.roles.values() for place in places}
    if not fact.versions:
        for flag in flags - heeded - UNHEEDED.get(label(fact), set()):
            yield f"`{flag}` plays a role in a fact like this one, and none here"


def _position_slips(role, places, listed):
    ordered = [each.name for each in listed if each.kind <= each.POSITIONAL_OR_KEYWORD]
    for position, name in enumerate(ordered):
        if position in places and name not in places:
            yield f"{role} is at {position}, where `{name}` stands"
        if name in places and position not in places and position < COUNTED and role not in BY_VALUE:
            yield f"{role} lacks the position {position} of `{name}`"


def check_roles(fact, owners):
    slips = list(role_slips(fact, owners))
    assert not slips, "\n".join(slips)
