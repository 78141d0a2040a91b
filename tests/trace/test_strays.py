"""A library's layer that is in no optimizer is a fault only with a sign that it was meant to train."""

import pytest
import torch
from transformers import BertConfig, BertLMHeadModel, BertModel, EncoderDecoderModel

import gradlint


def config(width, **more):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4, "vocab_size": 9}
    return BertConfig(hidden_size=width, **sizes, **more)


def train(optimizer, model, loss):
    for _ in range(3):
        model.zero_grad()
        loss().backward()
        optimizer.step()


def faults(report):
    return [(each.code, each.evidence) for each in report.findings if each.fails]


@pytest.mark.parametrize("has_empty_group", [True, False])
def test_an_empty_group_shows_that_a_filter_missed(has_empty_group):
    ids = torch.randint(9, (2, 4))
    with gradlint.watch() as report:
        model = BertModel(config(4))
        groups = [{"params": model.encoder.parameters()}] + [{"params": []}] * has_empty_group
        train(torch.optim.SGD(groups), model, lambda: model(ids).pooler_output.sum())
    assert [code for code, _ in faults(report)] == ["GL302"] * has_empty_group


@pytest.mark.parametrize("holds_all", [True, False])
def test_a_layer_that_a_wrapper_adds_needs_the_optimizer_too(holds_all):
    ids = torch.randint(9, (2, 4))
    with gradlint.watch() as report:
        encoder = BertModel(config(4), add_pooling_layer=False)
        decoder = BertLMHeadModel(config(8, is_decoder=True, add_cross_attention=True))
        model = EncoderDecoderModel(encoder=encoder, decoder=decoder)
        held = model.parameters() if holds_all else [*encoder.parameters(), *decoder.parameters()]
        train(torch.optim.SGD(held), model, lambda: model(ids, decoder_input_ids=ids).logits.std())
    assert ["enc_to_dec_proj" in evidence for _, evidence in faults(report)] == [True] * (not holds_all)
