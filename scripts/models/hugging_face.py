"""transformers."""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import transformers
from transformers import PreTrainedModel
from transformers.models.auto import configuration_auto, modeling_auto

from scripts.models import configs
from scripts.models.library import Library, Recipe, has_parameters

BARE = re.compile(r"((?<!Head)(?<!Heads)(?<!MT)Model|Backbone)$")
HEADS = re.compile(r"classifier|score|qa_outputs|class_predictor|fc|(\w+_)?head")  # where there is no base
EXAMPLE = re.compile(r">>> .*\b(\w+)\.from_pretrained\(\s*(?:\.\.\.\s*)?\"([\w.-]+/[\w.-]+)\"")
# Names that were copied from another family's examples, local folders, and a checkpoint of several types.
MISLEADING = re.compile(r"-2-7b-hf$|-8x7b-v0\.1$|-3b-mix-224$|^\./|^facebook/sam3$")


class Transformers(Library):
    name = "transformers"
    shards = 24
    is_exact = False

    def recipes(self) -> Iterator[Recipe]:
        for package in pkgutil.iter_modules(transformers.models.__path__):
            if package.name not in ("auto", "deprecated"):
                yield from self.recipes_of(package.name)

    def recipes_of(self, family: str) -> Iterator[Recipe]:
        package = import_module(f"transformers.models.{family}")
        for name, source in sorted(getattr(package, "_class_to_module", {}).items()):
            if re.match(r"modeling_(?!tf_|flax_)", source) and "pretrainedmodel" not in name.lower():
                cls = getattr(package, name, None)
                if inspect.isclass(cls) and issubclass(cls, PreTrainedModel):
                    yield Recipe(name, family, cls, partial(self.build, cls))

    def build(self, cls: Any, **keywords: Any) -> Any:
        usual = configs.keywords(cls.__name__, self.name, f"{self.name}-{self.release.partition('.')[0]}")
        with patch.object(PreTrainedModel, "initialize_weights"):
            return cls(_config_class(cls)(**usual | keywords))

    def holds_layers(self, module: str) -> bool:
        return bool(
            re.match(r"transformers\.(models\.(?!auto\.)|activations|modeling_layers|pytorch_utils)", module)
        )

    def swaps_in(self, module: str, mentioned: set[str]) -> bool:
        if module == "transformers.modeling_layers":  # its heads get their own family's base from AutoModel
            return False
        return any(re.match(r"AutoModel|AutoBackbone|load_backbone|timm", name) for name in mentioned)

    def base(self, model: Any) -> str | None:
        if BARE.search(type(model).__name__):
            return None
        prefix: str = model.base_model_prefix.replace("-", "_")
        if prefix in dict(model.named_children()):
            return prefix
        towers = _towers(model)  # some classes give a prefix that they do not have
        return towers[0] if towers in (["model"], ["backbone"], ["vision_model"], ["vlm"]) else None

    def heads(self, model: Any) -> list[str]:
        if BARE.search(type(model).__name__):
            return []
        children = [name for name, each in model.named_children() if has_parameters(each)]
        if base := self.base(model):
            return [name for name in children if name not in (base, *_towers(model))]
        names = [*children, "language_model.lm_head"]
        modules = dict(model.named_modules(remove_duplicate=False))
        return [name for name in names if name in modules and HEADS.fullmatch(name.rpartition(".")[2])]

    def tie(self, model: Any) -> None:
        for each in model.modules():
            if isinstance(each, PreTrainedModel):
                each.config.tie_word_embeddings = True
                with suppress(ValueError):  # it has several
                    each.config.get_text_config(decoder=True).tie_word_embeddings = True
        with suppress(AttributeError):  # its embeddings are not one table, so it cannot tie them
            model.tie_weights()

    def index(self) -> dict[str, Any]:
        auto = {}
        for name, cls in sorted(vars(modeling_auto).items()):
            if name.startswith("Auto") and getattr(cls, "_model_mapping", None) is not None:
                mapping = cls._model_mapping._model_mapping
                # Where there are several classes, the checkpoint chooses.
                auto[name] = {kind: each for kind, each in sorted(mapping.items()) if isinstance(each, str)}
        return {"auto": auto}

    def files(self) -> dict[str, dict[str, Any]]:
        """The checkpoints that the docstrings load with classes of just one type, which their name spells."""
        kinds = {recipe.name: recipe.maker.config_class.model_type for recipe in self.recipes()}
        claims: dict[str, set[str]] = {}
        for path in Path(transformers.models.__path__[0]).glob("*/modeling_*.py"):
            for cls, checkpoint in EXAMPLE.findall(path.read_text(encoding="utf-8")):
                if kinds.get(cls) in configuration_auto.CONFIG_MAPPING_NAMES:
                    claims.setdefault(checkpoint.lower(), set()).add(kinds[cls])
        sure = {name: min(each) for name, each in sorted(claims.items()) if _is_sure(name, each)}
        return {"checkpoints.json": {"checkpoints": sure}}


def _is_sure(checkpoint: str, kinds: set[str]) -> bool:
    kind, name = _letters(min(kinds)), _letters(checkpoint.partition("/")[2])
    spelled = [each for each in map(_letters, configuration_auto.CONFIG_MAPPING_NAMES) if each in name]
    closest = [each for each in spelled if each.startswith(kind)]  # pegasus-x-large is no `pegasus`
    return len(kinds) == 1 and closest == [kind] and not MISLEADING.search(checkpoint)


def _config_class(cls: Any) -> Any:
    """A part of a larger model may inherit the `config_class` of the whole, and ask for its own."""
    argument = inspect.signature(cls.__init__).parameters.get("config")
    asked = argument.annotation if argument else None
    parts = cls.config_class.sub_configs
    return asked if isinstance(parts, dict) and asked in parts.values() else cls.config_class


def _towers(model: Any) -> list[str]:
    """The children that are models in their own right."""
    inner = [(name, each) for name, each in model.named_children() if isinstance(each, PreTrainedModel)]
    return [name for name, _ in inner if not HEADS.fullmatch(name)]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name)
