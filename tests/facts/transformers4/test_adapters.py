import adapters
import torch
import transformers as hf
from facts.support import (
    IDS,
    bert_config,
    called,
    is_module_class,
    keyword,
    settings,
    trainable,
    training_state,
    with_gradient,
)

from gradlint.core import facts


def bert(*names):
    model = hf.BertModel(bert_config())
    adapters.init(model)
    for name in names:
        model.add_adapter(name, adapters.SeqBnConfig(reduction_factor=2))
    return model


def learning(model):
    """The adapters and fusions that a gradient reaches."""
    model.zero_grad()
    model(IDS)[0].sum().backward()
    parts = (name.split(".") for name in with_gradient(model))
    return {
        each[n + 1]
        for each in parts
        for n, word in enumerate(each)
        if word in ("adapters", "adapter_fusion_layer")
    }


def test_load_model(fact, tmp_path):
    hf.BertModel(bert_config()).save_pretrained(tmp_path)
    loaders = called(fact)
    for name in ("AutoAdapterModel", "BertAdapterModel"):
        model = loaders[f"adapters.{name}.from_pretrained"](tmp_path)
        assert isinstance(model, adapters.BertAdapterModel)
        assert all(each.requires_grad for each in model.parameters())
    owners = {load.__self__ for load in loaders.values()}
    assert {cls for cls in owners if not is_module_class(cls)} == {adapters.AutoAdapterModel}


def test_init(fact):
    for init in called(fact).values():
        model = hf.BertModel(bert_config())
        model.embeddings.requires_grad_(False)
        before = training_state(model)
        assert init(model) is None
        assert training_state(model) == before


def test_init__gives_a_load_adapter_that_freezes_nothing(tmp_path):
    bert("a").save_adapter(tmp_path, "a")
    adapters.init(model := hf.BertModel(bert_config()))
    model.load_adapter(str(tmp_path), set_active=True)
    assert all(each.requires_grad for each in model.parameters())


def test_add_adapter_is_made_active_by_position():
    model = bert()
    model.add_adapter("a", *[None] * (facts.for_method("add_adapter").roles["active"][0] - 1), True)
    assert model.active_adapters


def test_train_adapter(fact):
    """An adapter is out of use until one of these chooses it. Those that train also freeze the rest."""
    fusion = adapters.composition.Fuse("a", "b")
    for name in fact.methods:
        model = bert("a", "b")
        model.add_adapter_fusion(fusion)
        assert not learning(model)
        getattr(model, name)(fusion if name.endswith("fusion") else "a")
        assert learning(model) == {"a,b" if name.endswith("fusion") else "a"}, name
        assert model.pooler.dense.weight.requires_grad != name.startswith("train"), name


def test_add_adapter_can_put_it_to_use():
    model, fact = bert(), facts.for_method("add_adapter")
    getattr(model, fact.methods[0])(**{keyword(fact, "name"): "a", keyword(fact, "active"): True})
    assert learning(model) == {"a"}


def test_trainer(fact, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, cls in called(fact).items():
        model, seen = adapters.BertAdapterModel(bert_config()), []

        class Callback(hf.TrainerCallback):
            def on_pre_optimizer_step(self, *_, model, seen=seen, **__):
                seen.append(with_gradient(model))

        model.add_adapter("a", adapters.SeqBnConfig(reduction_factor=2))
        model.add_classification_head("a")
        model.train_adapter("a")
        args = settings(hf.Seq2SeqTrainingArguments, use_cpu=True)
        examples = [{"input_ids": IDS[0], "labels": torch.tensor(1)}]
        built = cls(model, args, train_dataset=examples, callbacks=[Callback()])
        assert isinstance(built, hf.Trainer) and built.model is model and built.args is args, name
        built.train()
        assert seen == [trainable(model)], name


def test_heads(fact, tmp_path):
    """They freeze nothing, and put no adapter to use."""
    for name in fact.methods:
        model = adapters.BertAdapterModel(bert_config())
        model.add_adapter("a", adapters.SeqBnConfig(reduction_factor=2))
        before = training_state(model.bert)
        assert getattr(model, name)(*[str(tmp_path)] * name.startswith("save"), "a") is None, name
        assert training_state(model.bert) == before, name
        assert not learning(model), name
