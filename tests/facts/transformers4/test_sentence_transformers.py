import torch
import transformers as hf
from facts.support import bert_config, called, is_installed, reaches, resolve, tokenizer


def test_old_encode(fact, tmp_path):
    """Before release 5 it runs under `no_grad`, so a layer that trains can take its result."""
    assert is_installed(fact) and "inference" not in fact.traits
    hf.BertModel(bert_config()).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    for name, encode in called(fact).items():
        model = resolve(name.rpartition(".")[0])(str(tmp_path), device="cpu", local_files_only=True)
        features, head = encode(model, ["a"], convert_to_tensor=True), torch.nn.Linear(8, 1)
        assert not features.requires_grad and reaches(head(features), head.weight), name
