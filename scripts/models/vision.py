"""torchvision, timm and OpenCLIP, in which a name fixes the whole tree."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from scripts.models.library import Library, Recipe, has_parameters

try:
    import torchvision
except RuntimeError:  # beside a CPU build of torch its compiled operators do not load, and two are missed
    for operator in ("nms", "qnms"):
        torch.library.define(
            f"torchvision::{operator}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        )
    import torchvision

import open_clip
import timm


class Torchvision(Library):
    name = "torchvision"
    shards = 2
    factories = ("get_model",)
    HEADS = (
        *("fc", "classifier", "heads", "head"),
        *("roi_heads.box_predictor", "roi_heads.mask_predictor", "roi_heads.keypoint_predictor"),
    )

    def recipes(self) -> Iterator[Recipe]:
        for name in torchvision.models.list_models():
            maker = torchvision.models.get_model_builder(name)
            family = maker.__module__.removeprefix("torchvision.models.")
            yield Recipe(name, family, maker, partial(self._as_if_pretrained, maker, name))

    @staticmethod
    def _as_if_pretrained(maker: Any, name: str) -> Any:
        """Weights change some trees: a detector's norms lose their parameters, for one."""
        weights = getattr(torchvision.models.get_model_weights(name), "DEFAULT", None)
        with (
            patch.object(torchvision.models.WeightsEnum, "get_state_dict"),
            patch.object(nn.Module, "load_state_dict"),
        ):
            return maker() if name.startswith("quantized_") else maker(weights=weights)

    def heads(self, model: Any) -> list[str]:
        return [name for name, each in model.named_modules() if name in self.HEADS and has_parameters(each)]


class Timm(Library):
    name = "timm"
    shards = 8
    factories = ("create_model",)

    def recipes(self) -> Iterator[Recipe]:
        for name in timm.list_models():
            maker = timm.models.model_entrypoint(name)
            build = partial(timm.create_model, name, num_classes=1000)
            yield Recipe(name, maker.__module__.rpartition(".")[2], maker, build)

    def holds_layers(self, module: str) -> bool:
        loading = ("_builder", "_factory", "_registry", "_hub", "_helpers")
        return super().holds_layers(module) and module.removeprefix("timm.models.") not in loading

    def heads(self, model: Any) -> list[str]:
        found = model.get_classifier() if hasattr(model, "get_classifier") else ()
        classifiers = found if isinstance(found, tuple | list) else [found]
        return [name for name, each in model.named_modules() if each in classifiers and has_parameters(each)]

    def index(self) -> dict[str, Any]:
        names = {*timm.list_models(), *timm.list_models(include_tags=True)}
        configs = {name: timm.models.get_pretrained_cfg(name) for name in sorted(names)}
        return {"headless": [name for name, config in configs.items() if config and not config.num_classes]}


class OpenClip(Library):
    name = "open_clip"
    shards = 1
    factories = ("create_model", "create_model_and_transforms", "create_model_from_pretrained")
    wrappers = ("TimmModel", "HFTextEncoder")

    def recipes(self) -> Iterator[Recipe]:
        for name in open_clip.list_models():
            # `force_custom_text` gives any model this class.
            yield Recipe(name, "clip", open_clip.CustomTextCLIP, partial(self._build, name))

    @staticmethod
    def _build(name: str) -> Any:
        return open_clip.create_model(name, device="meta", pretrained_text=False)

    def holds_layers(self, module: str) -> bool:
        return super().holds_layers(module) or Timm().holds_layers(module)
