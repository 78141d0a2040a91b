"""The table of models agrees with transformers 5 and diffusers."""

import diffusers
import pytest
import transformers as hf
from facts import model_table
from facts.model_table import check_rebuilt, check_tree, check_words, entry_of, weightless

from scripts.models.diffusion import Diffusers
from scripts.models.hugging_face import Transformers

TRANSFORMERS, DIFFUSERS = Transformers(), Diffusers()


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


def test_a_tie_that_only_a_config_makes_is_known():
    model = weightless(
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True))
    )
    ((left_out, kept),) = entry_of(TRANSFORMERS, "transformers.LlamaForCausalLM").tied
    assert model.get_parameter(left_out) is model.get_parameter(kept)
    assert left_out not in dict(model.named_parameters())


def test_a_rebuilt_autoencoder_is_the_stored_one():
    check_rebuilt(DIFFUSERS, [each for each in DIFFUSERS.recipes() if each.family == "autoencoder_kl"])


@pytest.mark.parametrize("name", ["UNet2DConditionModel", "ControlNetModel", "SD3Transformer2DModel"])
def test_a_diffusers_class_builds_the_tree(name):
    check_tree(entry_of(DIFFUSERS, f"diffusers.{name}"), weightless(getattr(diffusers, name)))


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("UNet2DConditionModel", {"addition_embed_type": "text", "num_class_embeds": 4}),
        ("UNet2DConditionModel", {"encoder_hid_dim": 8, "attention_type": "gated", "time_cond_proj_dim": 8}),
        ("UNet2DConditionModel", {"down_block_types": ("SimpleCrossAttnDownBlock2D",) * 4}),
        ("SD3Transformer2DModel", {"qk_norm": "rms_norm", "dual_attention_layers": (0,)}),
        ("WanTransformer3DModel", {"image_dim": 8, "added_kv_proj_dim": 8, "num_layers": 1}),
    ],
)
def test_words_cover_other_diffusers_configs(name, keywords):
    model = weightless(lambda: getattr(diffusers, name)(**keywords))
    check_words(entry_of(DIFFUSERS, f"diffusers.{name}"), model)
