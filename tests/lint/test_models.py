"""Looking models up in the table. tests/facts holds it against the real libraries."""

import json
import re
import zlib

import pytest

from gradlint.core import data, models
from gradlint.core.models import architectures, known_names, model_type

FOLDERS = sorted(path for path in models.TABLE.iterdir() if path.is_dir())


@pytest.mark.parametrize(
    ("maker", "name", "found"),
    [
        ("transformers.BertModel", None, "BertModel"),
        ("transformers.BertModel", "roberta", "BertModel"),
        ("transformers.models.bert.modeling_bert.BertModel", None, "BertModel"),
        ("transformers.CLIPTextModel", None, "CLIPTextModel"),
        ("transformers.AutoModelForCausalLM", "gpt2", "GPT2LMHeadModel"),
        ("diffusers.AutoencoderKL", None, "AutoencoderKL"),
        ("diffusers.models.UNet2DConditionModel", None, "UNet2DConditionModel"),
        ("torchvision.models.resnet50", None, "resnet50"),
        ("torchvision.models.resnet.resnet50", None, "resnet50"),
        ("torchvision.models.quantization.resnet50", None, "quantized_resnet50"),
        ("torchvision.models.detection.maskrcnn_resnet50_fpn", None, "maskrcnn_resnet50_fpn"),
        ("torchvision.models.get_model", "ResNet50", "resnet50"),
        ("timm.create_model", "resnet50", "resnet50"),
        ("timm.models.create_model", "resnet50.a1_in1k", "resnet50"),
        ("timm.create_model", "hf_hub:timm/resnet50.a1_in1k", "resnet50"),
        ("timm.models.resnet50", None, "resnet50"),
        ("open_clip.create_model_and_transforms", "ViT-B/32", "ViT-B-32"),
    ],
)
def test_what_a_call_builds(maker, name, found):
    assert {each.name for each in architectures(maker, name)} == {found}


@pytest.mark.parametrize(
    ("maker", "name"),
    [
        ("", None),
        ("mine.BertModel", None),
        ("transformers.AutoModel", None),
        ("transformers.AutoModel", "no-such-type"),
        ("transformers.AutoModel", "funnel"),  # it has two classes
        ("transformers.AutoModelForCTC", "llama"),
        ("transformers.BertConfig", None),
        ("timm.create_model", None),
        ("timm.create_model", "hf_hub:someone/resnet50"),
        ("open_clip.create_model", "hf-hub:laion/ViT-B-32"),
        ("open_clip.get_tokenizer", "ViT-B-32"),
        ("torchvision.models.ResNet", None),
    ],
)
def test_what_is_unknown(maker, name):
    assert architectures(maker, name) == ()


def test_the_newest_release_comes_first():
    assert [each.release[0] for each in architectures("transformers.BertModel")] == ["5", "4"]


def test_equal_blocks_are_one_part():
    layers = architectures("transformers.LlamaModel")[0].root.children["layers"]
    assert (layers.cls, list(layers.children)) == ("torch.nn.ModuleList", [str(each) for each in range(32)])
    assert len(set(layers.children.values())) == 1


@pytest.mark.parametrize(
    ("maker", "name", "base", "heads"),
    [
        ("transformers.BertModel", None, None, ()),
        ("transformers.BertForSequenceClassification", None, "bert", ("classifier",)),
        ("transformers.GPT2LMHeadModel", None, "transformer", ("lm_head",)),
        ("transformers.Wav2Vec2ForSequenceClassification", None, "wav2vec2", ("projector", "classifier")),
        ("transformers.T5ForConditionalGeneration", None, None, ("lm_head",)),
        ("transformers.LlavaForConditionalGeneration", None, "model", ("lm_head",)),
        ("transformers.SegformerForSemanticSegmentation", None, "segformer", ("decode_head",)),
        ("torchvision.models.vit_b_16", None, None, ("heads",)),
        ("timm.create_model", "convnext_tiny", None, ("head.fc",)),
        ("timm.create_model", "deit_tiny_distilled_patch16_224", None, ("head", "head_dist")),
    ],
)
def test_heads(maker, name, base, heads):
    assert {(each.base, each.heads) for each in architectures(maker, name)} == {(base, heads)}


@pytest.mark.parametrize(
    ("maker", "name", "is_open"),
    [
        ("transformers.LlamaForSequenceClassification", None, False),
        ("transformers.CLIPModel", None, False),
        ("transformers.LlavaForConditionalGeneration", None, True),
        ("transformers.DetrForObjectDetection", None, True),
        ("transformers.VisionEncoderDecoderModel", None, True),
        ("transformers.XmodModel", None, True),  # its config names an adapter for each language
        ("open_clip.create_model", "ViT-B-32", False),
        ("open_clip.create_model", "convnext_base", True),
    ],
)
def test_which_are_open(maker, name, is_open):
    assert {each.is_open for each in architectures(maker, name)} == {is_open}


def test_words_leave_out_what_only_other_classes_have():
    for each in architectures("transformers.LlamaForCausalLM"):
        assert not each.words & {"score", "classifier", "query", "hidden_size"}
        assert each.words < known_names("transformers")
    assert {"score", "classifier", "query"} < known_names("transformers")
    assert not known_names("mine")


@pytest.mark.parametrize(
    ("checkpoint", "kind"),
    [
        ("bert-base-uncased", "bert"),
        ("meta-llama/Llama-3.1-8B", "llama"),
        ("meta-llama/Llama-3.2-11B-Vision-Instruct", "mllama"),
        ("Qwen/Qwen2.5-0.5B-Instruct", "qwen2"),
        ("Qwen/Qwen2-VL-2B-Instruct", "qwen2_vl"),
        ("Qwen/Qwen3-30B-A3B", "qwen3_moe"),
        ("google/gemma-2b", "gemma"),
        ("google/gemma-2-2b", "gemma2"),
        ("google/gemma-3-1b-it", "gemma3_text"),
        ("microsoft/phi-2", "phi"),
        ("microsoft/phi-4", "phi3"),
        ("microsoft/deberta-v3-base", "deberta-v2"),
        ("facebook/deit-base-patch16-224", "vit"),
        ("Salesforce/blip-itm-base-coco", "blip"),  # from a docstring
        ("microsoft/Phi-3-small-8k-instruct", None),
        ("google/pegasus-x-large", None),
        ("meta-llama/Llama-9-8B", None),
        ("someone/bert-base-uncased", None),
        ("/bert-base-uncased", None),
        ("runs/google/gemma-2b", None),
        ("", None),
    ],
)
def test_model_type(checkpoint, kind):
    assert model_type(checkpoint) == kind


def test_the_patterns_name_real_types_and_agree_with_the_docstrings():
    publishers = data.read(models.TABLE / "checkpoints.toml")["publishers"]
    for kind, pattern in (each for patterns in publishers.values() for each in patterns.items()):
        re.compile(pattern)
        autos = ("AutoModel", "AutoModelForImageTextToText")
        assert any(architectures(f"transformers.{auto}", kind) for auto in autos), kind
    for path in models.TABLE.glob("*/checkpoints.json"):
        for checkpoint, kind in json.loads(path.read_text())["checkpoints"].items():
            assert model_type(checkpoint) == kind, checkpoint


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_every_entry_can_be_read(folder):
    index = json.loads((folder / "index.json").read_text())
    assert folder.name == f"{index['library']}-{index['release']}"
    for name in index["models"]:
        factory = index["factories"][0] if index["factories"] else name
        found = {each.release: each for each in architectures(f"{index['library']}.{factory}", name)}
        entry = found[index["release"]]
        for path in (*entry.heads, *filter(None, [entry.base])):
            part = entry.root
            for piece in path.split("."):
                assert piece in part.children, (name, path)
                part = part.children[piece]


def test_the_table_is_small():
    assert sum(len(zlib.compress(path.read_bytes())) for path in models.TABLE.rglob("*.json")) < 1_000_000
