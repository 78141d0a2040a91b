import pytest
import torch
import transformers as hf
from datasets import Dataset
from facts.support import bert_config, called, is_installed, live, reaches, resolve, tokenizer
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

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


def softmax_loss(saved):
    model = SentenceTransformer(saved, device="cpu", local_files_only=True)
    return model, SoftmaxLoss(model, model.get_embedding_dimension(), 2)


def test_softmax_loss(fact, saved):
    """It holds the model, and a classifier that the model does not."""
    model, loss = softmax_loss(saved)
    assert set(called(fact).values()) == {SoftmaxLoss} and loss.model is model
    for name, kind in fact.children.items():
        assert type(getattr(loss, name)) is resolve(kind)
        assert set(loss.parameters()) - set(model.parameters()) == set(getattr(loss, name).parameters())


def test_softmax_loss_call(saved):
    model, loss = softmax_loss(saved)
    result = loss([model.preprocess(["a"]), model.preprocess(["b"])], torch.tensor([1]))
    assert not result.dim() and reaches(result, loss.classifier.weight)
    assert reaches(result, next(model.parameters()))


@pytest.mark.parametrize("is_given", [False, True])
def test_trainer(fact, saved, tmp_path, is_given):
    """Its own optimizer holds the loss too, and it adds nothing to one that it is given."""
    pairs = Dataset.from_dict({"first": ["a"], "second": ["b"], "label": [1]})
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    for cls in set(called(fact).values()):
        model, loss = softmax_loss(saved)
        before, optimizer = (
            loss.classifier.bias.tolist(),
            torch.optim.SGD(model.parameters()) if is_given else None,
        )
        settings = SentenceTransformerTrainingArguments(str(tmp_path), max_steps=2, **quiet)
        cls(model, settings, pairs, None, loss, optimizers=(optimizer, None)).train()
        assert (loss.classifier.bias.tolist() == before) == is_given
