"""Holds rules/models/ against real models, in either environment."""

import json

from gradlint.core import models
from scripts.models import building, table
from scripts.models.library import Recipe


def entry_of(library, maker, name=None):
    """The architecture in the installed release."""
    found = [each for each in models.architectures(maker, name) if each.release == library.release]
    assert found, f"the table lacks {name or maker} of {library.name} {library.release}: run `make models`"
    return found[0]


def weightless(make):
    return building.build(Recipe("", "", None, make))


def check_rebuilt(library, recipes):
    """The generator still writes what is stored for this family."""
    recipes = sorted(recipes, key=lambda recipe: recipe.name)
    key = recipes[0].family
    path = models.TABLE / f"{library.name}-{library.release}" / models.shard_of(key, library.shards)
    assert table.family(library, recipes, []) == json.loads(path.read_text())["families"][key]


def check_tree(entry, model):
    """The names are torch's own, in its order."""
    left_out = tuple(f"{name}." for name, _ in entry.shared)
    modules = {name: part for name, part in entry.root.modules() if not f"{name}.".startswith(left_out)}
    assert list(modules) == [name for name, _ in model.named_modules()]
    for name, module in model.named_modules():
        assert modules[name].cls.removeprefix("torch.nn.") in [cls.__name__ for cls in type(module).__mro__]
    is_tied = {name for name, kept in entry.tied if model.get_parameter(name) is model.get_parameter(kept)}
    names = [name for name in entry.root.parameter_names() if name not in is_tied]
    assert names == [name for name, _ in model.named_parameters()]


def check_words(entry, model):
    """A variant has names that the table's tree lacks, and `words` has them all."""
    paths = [*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)]
    names = {piece for path, _ in paths for piece in path.split(".") if piece and not piece.isdigit()}
    assert names - entry.root.attributes(), "this is no variant"
    assert not names - entry.words


def check_transformers_variant(library, cls, keywords):
    entry = entry_of(library, f"transformers.{cls.__name__}")
    assert not entry.is_open
    check_words(entry, weightless(lambda: cls(cls.config_class(**keywords))))


TRANSFORMERS_FAMILIES = ["bert", "t5", "clip"]
TRANSFORMERS_TYPES = [
    ("AutoModelForCausalLM", "llama"),
    ("AutoModelForCausalLM", "gpt2"),
    ("AutoModelForMaskedLM", "roberta"),
    ("AutoModelForSeq2SeqLM", "bart"),
    ("AutoModelForSequenceClassification", "qwen2"),
    ("AutoModelForImageClassification", "swin"),
    ("AutoModelForCTC", "wav2vec2"),
    ("AutoModelForSpeechSeq2Seq", "whisper"),
    ("AutoModelForImageTextToText", "llava"),
]
TRANSFORMERS_VARIANTS = [
    ("BertModel", {"is_decoder": True, "add_cross_attention": True}),
    ("GPT2LMHeadModel", {"add_cross_attention": True}),
    ("T5ForConditionalGeneration", {"feed_forward_proj": "gated-gelu"}),
    ("OPTForCausalLM", {"word_embed_proj_dim": 512}),
    ("FalconForCausalLM", {"new_decoder_architecture": True}),
    ("PhiForCausalLM", {"qk_layernorm": True}),
    ("DebertaV2Model", {"conv_kernel_size": 3, "type_vocab_size": 2, "embedding_size": 64}),
    ("Wav2Vec2ForCTC", {"add_adapter": True, "do_stable_layer_norm": True, "adapter_attn_dim": 16}),
    ("BeitModel", {"use_absolute_position_embeddings": True, "use_relative_position_bias": True}),
    ("Dinov2Model", {"use_swiglu_ffn": True}),
]
