import open_clip
import torch
from facts.support import keyword


def parts(model):
    return [name for name, _ in model.named_children()]


def test_create_model(fact):
    with torch.device("meta"):
        usual = open_clip.create_model("ViT-S-32", device="meta")
        reshaped = open_clip.create_model("ViT-S-32", device="meta", **{keyword(fact, "reshapes"): True})
    assert {each.requires_grad for each in usual.parameters()} == {True}
    assert parts(usual) != parts(reshaped)


def test_create_model_and_transforms():
    with torch.device("meta"):
        model, *transforms = open_clip.create_model_and_transforms("ViT-S-32", device="meta")
    assert isinstance(model, open_clip.CLIP)
    assert [isinstance(each, torch.nn.Module) for each in transforms] == [False, False]
