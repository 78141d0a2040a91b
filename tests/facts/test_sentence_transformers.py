import pytest
import torch
import transformers as hf
from facts.support import bert_config, called, is_installed, live, reaches, resolve, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    hf.BertForSequenceClassification(bert_config(num_labels=1)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def load(name, folder):
    """The model that has the named method."""
    return resolve(name.rpartition(".")[0])(folder, device="cpu", local_files_only=True)


def texts(name):
    return [("a", "b")] if "CrossEncoder" in name else ["a"]


def test_models(fact, saved):
    """Each loads a trainable module, whose `forward` keeps the graph."""
    for name, cls in called(fact).items():
        model = cls(saved, device="cpu", local_files_only=True)
        output = model(model.preprocess(texts(name)))
        assert all(each.requires_grad for each in model.parameters()), name
        assert reaches(
            output["scores" if "CrossEncoder" in name else "sentence_embedding"], next(model.parameters())
        ), name


def test_encode(fact, saved):
    for name, encode in called(fact).items():
        result = encode(load(name, saved).train(), texts(name), convert_to_tensor=True)
        assert not result.requires_grad, name
        assert result.is_inference() == ("inference" in fact.traits), name


def test_old_predict(fact, saved):
    """Inference mode came with release 4."""
    for name, predict in called(fact).items():
        result = predict(load(name, saved), texts(name), convert_to_tensor=True)
        assert not result.requires_grad and result.is_inference() != is_installed(fact), name


def test_preprocess(fact, saved):
    for name, preprocess in called(fact).items():
        tensors = [
            each for each in preprocess(load(name, saved), texts(name)).values() if torch.is_tensor(each)
        ]
        assert tensors and not any(each.is_floating_point() or each.is_inference() for each in tensors), name


def test_similarities(fact):
    a, b = live(), live()
    for name, similarity in called(fact).items():
        assert reaches(similarity(a, b), a) and reaches(similarity(a, b), b), name
        assert not similarity(a.detach(), b.detach()).requires_grad, name
