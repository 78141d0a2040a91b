"""What is found in compiled code: its symptoms in a full run, and its lines in a diagnosis."""

import pytest
import torch
from support import traced, write

from gradlint.confirm import judge
from gradlint.core.survey import Survey
from gradlint.trace.startup import Stop
from gradlint.trace.tracer import Tracer

from . import planted
from .runs import plain, planted_faults

pytestmark = pytest.mark.filterwarnings("ignore")
parts = pytest.mark.parametrize("part", ["model", "loss", "step", "update"])
ORDERS = {
    "clear backward step": None,
    "backward step by-hand": None,
    "backward step": "GL501",
    "backward clear step": "GL502",
    "clear backward": "GL504",
}


def train(part, is_faulty=False, order="clear backward step", device="cpu"):
    """The weights that it ends with, and the graphs that were compiled."""
    torch.compiler.reset()
    net, graphs = planted.Net(is_faulty).to(device), []
    optimizer, actions = planted.make_optimizer(net, is_faulty), order.split()

    def backend(graph, inputs):
        graphs.append([node.op for node in graph.graph.nodes])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compiled(name, function):
        return torch.compile(function, backend=backend) if name == part else function

    model, update = compiled("model", net), compiled("update", lambda: optimizer.step())
    loss = compiled("loss", lambda x: model(x) / 2)

    def step(x):
        if actions[0] == "clear":
            optimizer.zero_grad()
        loss(x).backward()
        if actions[1] == "clear":
            optimizer.zero_grad()
        if "step" in actions:
            update()
        if "by-hand" in actions:
            for each in net.parameters():
                if each.grad is not None:
                    each.grad.zero_()

    for x in planted.batches():
        compiled("step", step)(x.to(device))
    return plain(net.state_dict()), graphs


def faults(tracer):
    return [each for each in judge(Survey(), tracer.trace) if each.fails]


@parts
def test_a_correct_run_is_the_same_and_its_steps_are_counted(part, device):
    with Tracer() as tracer:
        weights, graphs = train(part, device=device)
    assert (weights, graphs) == train(part, device=device) and graphs
    assert (tracer.trace.steps, tracer.trace.is_judged, faults(tracer)) == (planted.STEPS, True, [])
    assert {each.status.value for each in tracer.trace.parameters} == {"frozen", "learning"}


@pytest.mark.parametrize("part", ["model", "loss", "step"])
def test_a_full_run_gives_the_symptoms_and_the_command(part, device):
    with Tracer() as tracer:
        train(part, is_faulty=True, device=device)
    found = {each.code: each for each in faults(tracer)}
    assert sorted(found) == ["GL101", "GL302", "GL308"]
    assert [(code, found[code].span.row) for code in ("GL101", "GL302")] == planted_faults()[:2]
    assert "side" in found["GL308"].message and "gain" in found["GL302"].message
    assert "gradlint run --steps 3" in found["GL308"].evidence
    assert ["gradlint run --steps 3" in gap for gap in tracer.trace.gaps] == [True]


@parts
@pytest.mark.parametrize("is_faulty", [True, False])
def test_a_diagnosis_names_the_lines(part, is_faulty, device):
    with pytest.raises(Stop), Tracer(stop_after=3) as tracer:
        train(part, is_faulty, device=device)
    found = sorted((each.code, each.span.row) for each in judge(Survey(), tracer.trace))
    assert found == planted_faults() * is_faulty
    assert tracer.trace.ran_eagerly
    assert train(part, device=device)[1], "it compiles again afterwards"


@pytest.mark.slow
@pytest.mark.parametrize("part", ["model", "step"])
@pytest.mark.parametrize("order", list(ORDERS)[1:])
def test_the_order_of_calls_is_judged_in_a_full_run(part, order):
    with Tracer() as tracer:
        train(part, order=order)
    assert [each.code for each in faults(tracer)] == [ORDERS[order]] * bool(ORDERS[order])


def rounds(model, x):
    return model[1](model[0](x).round()).square().mean()  # here


def rounds_straight_through(model, x):
    hidden = model[0](x)
    loss = model[1](hidden + (hidden.round() - hidden).detach()).square().mean()
    return loss + (loss.round() - loss).detach()


def adds_a_score(model, x):
    output = model(x)
    right = (output.argmax(1) == 0).float().mean()  # here
    return output.square().mean() + 0.5 * (1 - right)


def logs_a_score(model, x):
    output = model(x)
    return output.square().mean() + 0 * output.detach().mean()


def cuts_a_layer_off(model, x):
    with torch.no_grad():
        hidden = model[0](x)  # here
    return model[1](hidden).square().mean()


@pytest.mark.parametrize(
    ("loss", "code"),
    [
        (rounds, "GL102"),
        (adds_a_score, "GL102"),
        (cuts_a_layer_off, "GL202"),
        (rounds_straight_through, None),
        (logs_a_score, None),
    ],
)
def test_a_cut_is_read_from_the_compiled_graph(loss, code):
    torch.manual_seed(0)
    with Tracer() as tracer:
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters())
        for x in planted.batches():
            optimizer.zero_grad()
            torch.compile(loss, backend="aot_eager")(model, x).backward()
            optimizer.step()
    assert [(each.code, each.span.line[-6:]) for each in faults(tracer)] == [(code, "# here")] * bool(code)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_model_that_is_cleared_inside_a_compiled_step(is_late):
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters())

    @torch.compile(backend="aot_eager")
    def step(x):
        model(x).square().mean().backward()
        for action in (optimizer.step, model.zero_grad) if is_late else (model.zero_grad, optimizer.step):
            action()

    torch.compiler.reset()
    with Tracer() as tracer:
        for x in planted.batches():
            step(x)
    assert [each.code for each in faults(tracer)] == ["GL502"] * (not is_late)


def test_the_command_says_that_it_ran_eagerly(tmp_path):
    text = """
    import torch
    model = torch.compile(torch.nn.Linear(2, 1), fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        optimizer.zero_grad()
        model(torch.ones(2)).backward()
        optimizer.step()
    """
    write(tmp_path, {"a.py": text})
    done, findings = traced(tmp_path, "--no-lint", "--steps", "3", "a.py")
    assert (done.returncode, findings) == (0, [])
    assert "Compiled code ran eagerly" in done.stderr
