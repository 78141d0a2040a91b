"""The fixture `assert_trains`."""

import copy
import re

import peft
import pytest
import torch
from facts.support import IDS, llama
from torch import nn

from gradlint.integrations.pytest_plugin import assert_trains as assert_trains

from .jobs import DEAD_TERM, NAN, NO_GRAPH, ROWS, Net

pytestmark = [pytest.mark.usefixtures("job"), pytest.mark.filterwarnings("ignore")]


def step(net, *trained, kind=torch.optim.SGD, **options):
    parameters = [each for part in trained or [net] for each in part.parameters()]
    optimizer = kind(parameters, **{"lr": 0.1} | options)
    net(ROWS)["loss"].backward()
    optimizer.step()


def frozen_body(fault=None):
    net = Net(fault)
    net.body.requires_grad_(False)
    return net


def failure(expectation, block):
    with pytest.raises(AssertionError) as caught, expectation:
        block()
    return str(caught.value)


WAYS = {
    "module": lambda net: [net, net.head],
    "only the module": lambda net: [net.head],
    "parameters": lambda net: [net, net.head.weight, net.head.bias],
    "generator": lambda net: [net, net.head.parameters()],
    "name": lambda net: [net, "head"],
    "glob": lambda net: [net, "h*.weight", "[gh]ead.b*"],
    "expression": lambda net: [net, re.compile("ead")],
}


@pytest.mark.parametrize("parts", WAYS.values(), ids=WAYS)
def test_ways_to_name_the_head(parts, assert_trains):
    with assert_trains(*parts(net := frozen_body())) as report:
        step(net)
    assert [each.name for each in report.parameters if each.reached] == ["head.weight", "head.bias"]
    net = Net()
    assert failure(assert_trains(*parts(net)), lambda: step(net)).startswith(
        "2 other parameters trained:\n  body.0.weight"
    )


def test_all_but_some(assert_trains):
    with assert_trains(net := frozen_body(), but="body"):
        step(net)
    text = failure(assert_trains(net := frozen_body(), but=["body.0.bias"]), lambda: step(net))
    assert text.startswith(
        "1 parameter did not train, because `requires_grad` is False:\n  body.0.weight\n\n"
    )


def test_a_failure_shows_the_finding_and_the_tree(assert_trains):
    class Cut(Net):
        def forward(self, x):
            return {"loss": self.head(self.body(x).detach()).square().mean()}

    text = failure(assert_trains(net := Cut()), lambda: step(net))
    complaint, finding, _, tree = text.split("\n\n")
    assert (
        complaint
        == "2 parameters did not train, because no gradient arrived:\n  body.0.weight\n  body.0.bias"
    )
    assert finding.startswith("GL101 warning, confirmed") and "self.body(x).detach()" in finding
    assert re.search("body.*✗ unreached", tree) and re.search("head.*✓ learning", tree)
    with assert_trains(net := Cut(), "head"):  # this test says that the cut is meant
        step(net)


def test_a_part_may_be_meant_to_stay_out_of_the_optimizer(assert_trains):
    with assert_trains(net := Net(), "head"):
        step(net, net.head)
    text = failure(assert_trains(net := Net()), lambda: step(net, net.head))
    assert "no optimizer's step applied it:\n  body.0.weight" in text and "GL302" in text


def test_a_fault_fails_it_although_the_right_parts_train(assert_trains):
    text = failure(assert_trains(net := frozen_body(DEAD_TERM), "head"), lambda: step(net))
    assert text.startswith("GL101 warning, confirmed") and DEAD_TERM in text


def test_gradients_that_train_nothing(assert_trains):
    net = Net(NAN)
    assert "was not finite" in failure(assert_trains(net), lambda: step(net))
    net = Net()
    assert "the values did not change" in failure(assert_trains(net), lambda: step(net, lr=0))
    (net := Net()).head.weight.register_hook(torch.zeros_like)
    text = failure(assert_trains(net), lambda: step(net, kind=torch.optim.AdamW))  # its decay moves it
    assert text.startswith("1 parameter did not train, because the gradient was zero:\n  head.weight")


def test_a_group_with_no_learning_rate_does_not_train(assert_trains):
    def block():
        groups = [{"params": net.body.parameters(), "lr": 0}, {"params": net.head.parameters()}]
        net(ROWS)["loss"].backward()
        torch.optim.Adam(groups).step()

    with assert_trains(net := Net(), "head"):
        block()
    net = Net()
    assert "did not change:\n  body.0.weight\n  body.0.bias\n\n" in failure(assert_trains(net), block)


def test_a_frozen_weight_with_an_old_gradient_still_moves(assert_trains):
    step(net := Net())
    net.body.requires_grad_(False)
    assert "2 other parameters trained" in failure(assert_trains(net, "head"), lambda: step(net))


def test_a_block_with_no_step_or_no_backward_pass(assert_trains):
    def block():
        net(ROWS)["loss"].backward()

    net = frozen_body()
    assert "no optimizer's step" in failure(assert_trains(net, "head"), block)
    with assert_trains(net := frozen_body(), "head", step=False):
        block()
    net = Net()
    assert "2 other parameters" in failure(assert_trains(net, "head", step=False), block)
    assert failure(assert_trains(net), lambda: net(ROWS)).startswith("no backward pass was traced")


def test_updates_by_hand_train_and_averages_do_not(assert_trains):
    both = nn.ModuleDict({"student": (student := Net()), "teacher": copy.deepcopy(student)})
    with assert_trains(both, "student"):
        student(ROWS)["loss"].backward()
        with torch.no_grad():
            for own, average in zip(student.parameters(), both["teacher"].parameters(), strict=True):
                own -= 0.1 * own.grad
                average.lerp_(own, 0.1)
    assert not torch.equal(both["teacher"].head.bias, Net().head.bias)


def test_parts_outside_the_model(assert_trains):
    def block():
        (net(ROWS)["loss"] * scale.exp()).backward()
        torch.optim.SGD([*net.parameters(), scale], 0.1).step()

    net, scale = Net(), nn.Parameter(torch.zeros(()))
    with assert_trains(net, net, scale):
        block()
    net = Net()
    assert failure(assert_trains(net), block).startswith("1 other parameter trained")


def test_frozen_weights_of_other_types(assert_trains):
    net = frozen_body()
    for name, dtype in (("small", torch.float8_e4m3fn), ("packed", torch.uint8)):
        net.register_parameter(name, nn.Parameter(torch.ones(3, 2).to(dtype).T, requires_grad=False))
    with assert_trains(net, "head") as report:
        step(net)
    assert sum(not each.trainable for each in report.parameters) == 4


def test_a_lazy_layer(assert_trains):
    (net := frozen_body()).head = nn.LazyLinear(2)
    with assert_trains(net, "head") as report:
        step(net)
    assert report.parameters[-2].size == 16


def test_one_step_of_a_new_lora(assert_trains):
    def block():
        optimizer = torch.optim.AdamW(model.parameters())
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()

    def adapted():
        return peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))

    with assert_trains(model := adapted(), "*.lora_?"):
        block()
    text = failure(assert_trains(model := adapted(), "*.lora_B"), block)
    assert re.match(r"\d other parameters trained:\n(  \S+lora_A\S+\n)+\n", text)


def test_a_tied_weight_goes_by_both_names(assert_trains):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    with assert_trains(model, "1") as report:
        model(ROWS).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert len(report.parameters) == 2


def test_a_pattern_that_matches_nothing_lists_the_names(assert_trains):
    with pytest.raises(ValueError) as caught, assert_trains(net := frozen_body(), "heads"):
        step(net)
    assert str(caught.value) == (
        "no parameter or module matches `heads`; did you mean `head`? The model has:\n"
        "  body.0.weight\n  body.0.bias\n  head.weight\n  head.bias"
    )
    deep = nn.Sequential(*(nn.ModuleDict({"query": nn.Linear(1, 1)}) for _ in range(24)))
    names = r"did you mean `\*.query`\? The model has:\n  \*.query.weight\n  \*.query.bias$"
    with pytest.raises(ValueError, match=names), assert_trains(deep, but="query"):
        pass


def test_wrong_arguments(assert_trains):
    with pytest.raises(TypeError, match="takes the model first, and got a `str`"):
        assert_trains("head")
    with pytest.raises(TypeError, match="not a `Tensor`"):
        assert_trains(Net(), ROWS)
    with pytest.raises(ValueError, match="empty list"):
        assert_trains(Net(), [])
    with (
        pytest.raises(ValueError, match="`Tanh` has no parameters"),
        assert_trains(net := Net(), net.body[1]),
    ):
        pass


def test_a_crash_passes_through_with_its_finding(assert_trains, request):
    with pytest.raises(RuntimeError, match="does not require grad"), assert_trains(net := Net(NO_GRAPH)):
        step(net)
    assert [text[:11] for _, title, text in request.node._report_sections if title == "gradlint"] == [
        "GL101 error"
    ]
