"""transformers and diffusers, in which a checkpoint's config decides the number of blocks."""

import inspect
import pkgutil
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import transformers
from transformers.models.auto import modeling_auto

from scripts.models import configs
from scripts.models.library import Library, Recipe, has_parameters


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
            if not source.startswith("modeling_") or source.startswith(("modeling_tf_", "modeling_flax_")):
                continue
            cls = getattr(package, name, None)
            is_model = inspect.isclass(cls) and issubclass(cls, transformers.PreTrainedModel)
            if is_model and "pretrainedmodel" not in name.lower():
                yield Recipe(name, family, cls, partial(self.build, cls))

    @staticmethod
    def build(cls: Any, config: Any = None) -> Any:
        with patch.object(transformers.PreTrainedModel, "initialize_weights"):
            return cls(config or configs.for_transformers(cls))

    def holds_layers(self, module: str) -> bool:
        layers = ("models.", "activations", "modeling_layers", "pytorch_utils")
        inner = module.removeprefix("transformers.")
        return inner != module and inner.startswith(layers) and not inner.startswith("models.auto")

    def swaps_in(self, module: str, mentioned: set[str]) -> bool:
        if module == "transformers.modeling_layers":  # its heads get their own family's base from AutoModel
            return False
        return any(
            name.startswith(("AutoModel", "AutoBackbone", "load_backbone", "timm")) for name in mentioned
        )

    def base(self, model: Any) -> str | None:
        prefix: str = model.base_model_prefix
        return prefix if prefix in dict(model.named_children()) else None

    def heads(self, model: Any) -> list[str]:
        base = self.base(model)
        return [
            name for name, each in model.named_children() if base and name != base and has_parameters(each)
        ]

    def tie(self, model: Any) -> None:
        for each in model.modules():
            if isinstance(each, transformers.PreTrainedModel):
                each.config.tie_word_embeddings = True
                each.config.get_text_config(decoder=True).tie_word_embeddings = True
        model.tie_weights()

    def index(self) -> dict[str, Any]:
        auto = {}
        for name, cls in sorted(vars(modeling_auto).items()):
            if name.startswith("Auto") and getattr(cls, "_model_mapping", None) is not None:
                mapping = cls._model_mapping._model_mapping
                # Where there are several classes, the checkpoint chooses.
                auto[name] = {kind: each for kind, each in sorted(mapping.items()) if isinstance(each, str)}
        return {"auto": auto}
