"""The table of models agrees with transformers 4, torchvision, timm and OpenCLIP."""

import open_clip
import pytest
import timm
import torchvision
import transformers as hf
from facts import model_table
from facts.model_table import check_rebuilt, check_tree, check_words, entry_of, weightless

from scripts.models.hugging_face import Transformers
from scripts.models.vision import OpenClip, Timm, Torchvision

TRANSFORMERS, TORCHVISION, TIMM, OPEN_CLIP = Transformers(), Torchvision(), Timm(), OpenClip()


@pytest.mark.parametrize("family", model_table.TRANSFORMERS_FAMILIES)
def test_a_rebuilt_family_is_the_stored_one(family):
    check_rebuilt(TRANSFORMERS, TRANSFORMERS.recipes_of(family))


@pytest.mark.parametrize(("auto", "kind"), model_table.TRANSFORMERS_TYPES)
def test_an_auto_class_builds_the_tree(auto, kind):
    model = weightless(lambda: getattr(hf, auto).from_config(hf.AutoConfig.for_model(kind)))
    check_tree(entry_of(TRANSFORMERS, f"transformers.{auto}", kind), model)


@pytest.mark.parametrize(("name", "keywords"), model_table.TRANSFORMERS_VARIANTS)
def test_words_cover_other_configs(name, keywords):
    model_table.check_transformers_variant(TRANSFORMERS, getattr(hf, name), keywords)


@pytest.mark.parametrize(
    ("library", "family"),
    [(TORCHVISION, "mobilenetv3"), (TORCHVISION, "detection.retinanet"), (TIMM, "convit")],
)
def test_a_rebuilt_vision_family_is_the_stored_one(library, family):
    check_rebuilt(library, [each for each in library.recipes() if each.family == family])


@pytest.mark.parametrize("name", ["resnet50", "vit_b_16", "efficientnet_b0", "regnet_y_400mf", "r3d_18"])
def test_torchvision_builds_the_tree(name):
    model = weightless(lambda: torchvision.models.get_model(name))
    check_tree(entry_of(TORCHVISION, "torchvision.models.get_model", name), model)


@pytest.mark.parametrize(
    ("name", "is_headless"),
    [
        ("resnet50.a1_in1k", False),
        ("convnext_tiny", False),
        ("deit_tiny_distilled_patch16_224", False),
        ("vit_small_patch16_224", False),
        ("vit_small_patch16_224.dino", True),
        ("vit_small_patch14_dinov2", True),
    ],
)
def test_timm_builds_the_tree(name, is_headless):
    entry = entry_of(TIMM, "timm.create_model", name)
    check_tree(entry, weightless(lambda: timm.create_model(name, num_classes=3)))
    as_it_comes = weightless(lambda: timm.create_model(name))
    in_head = [each for head in entry.heads for each in as_it_comes.get_submodule(head).parameters()]
    assert entry.is_headless == is_headless == (not in_head)


@pytest.mark.parametrize("name", ["ViT-B-32", "RN50", "convnext_base", "coca_ViT-B-32"])
def test_open_clip_builds_the_tree(name):
    model = weightless(lambda: open_clip.create_model(name, device="meta"))
    check_tree(entry_of(OPEN_CLIP, "open_clip.create_model", name), model)


@pytest.mark.parametrize(
    ("library", "factory", "name", "keywords"),
    [
        (TORCHVISION, torchvision.models.get_model, "vit_b_16", {"representation_size": 8}),
        (TORCHVISION, torchvision.models.get_model, "googlenet", {"aux_logits": True}),
        (TIMM, timm.create_model, "resnet50", {"block_args": {"attn_layer": "se"}}),
        (TIMM, timm.create_model, "vit_tiny_patch16_224", {"global_pool": "map", "init_values": 0.1}),
        (TIMM, timm.create_model, "vit_tiny_patch16_224", {"reg_tokens": 4}),
        (TIMM, timm.create_model, "convnext_tiny", {"use_grn": True, "head_hidden_size": 8}),
        (OPEN_CLIP, open_clip.create_model, "ViT-B-32", {"init_logit_bias": -10, "device": "meta"}),
        (OPEN_CLIP, open_clip.create_model, "ViT-B-32", {"force_custom_text": True, "device": "meta"}),
    ],
)
def test_words_cover_other_keywords(library, factory, name, keywords):
    entry = entry_of(library, f"{library.name}.{factory.__name__}", name)
    check_words(entry, weightless(lambda: factory(name, **keywords)))
