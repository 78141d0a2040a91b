import pytest
import torch
from support import DEVICES


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def lm(device):
    from transformers import GPT2Config, GPT2LMHeadModel  # `make test-releases` has only torch

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=40, n_embd=16, n_layer=2, n_head=2, bos_token_id=None, eos_token_id=None)
    return GPT2LMHeadModel(config).to(device)


@pytest.fixture
def ids(lm):
    return torch.randint(1, 40, (4, 6)).to(lm.device)
