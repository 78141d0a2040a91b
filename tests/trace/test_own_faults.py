"""An exception in the tracer's own code never reaches the program, and changes nothing that it computes."""

import inspect
import sys
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path

import pytest
import torch
from support import gradlint as command
from support import write
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlint.api
import gradlint.trace
from gradlint.trace import symptoms
from gradlint.trace.keepers.bookkeeper import Bookkeeper
from gradlint.trace.keepers.losses import LossWatcher
from gradlint.trace.lines.frames import outwards
from gradlint.trace.records.ledger import Ledger
from gradlint.trace.run import Watcher
from gradlint.trace.startup import Stop
from gradlint.trace.tracer import Tracer

from .leftovers import changes, process_state, without_collector
from .runs import adam, plain

FOLDER = str(Path(gradlint.trace.__file__).parent)
WATCHERS = (Bookkeeper, LossWatcher, *symptoms.WATCHERS)
ENTRY_POINTS = [name for name, each in vars(Watcher).items() if inspect.isfunction(each)]
ENTRY_POINTS.remove("after_engine")  # it takes DeepSpeed, and is told in the same way as `after_scaler`
# The program or torch calls these, so nothing of gradlint's is around them. They only pass a call on.
DOORS = {
    "tracer": "__enter__ __exit__ start stop remove _references_of_others",
    "forward": "_before_forward _setting_mode",
    "backward": "_backward",
    "step": "_before_step _after_step _end_update _scaled_step _engine_step _clearing",
    "run": "safely contained around hook",
    "mode": "__torch_function__ _follow unwatched _variable _unseen _checkpoint",
    "patches": "wrapper has_any_hook",
    "modes": "has_torch_function",
    "compilers": "call_compiler _switch _export",
    "startup": "find_spec execute_then_act",
    "bookkeeper": "set_attribute",
    "grad_reads": "read",
    "listening": "_before_forward _after_forward",
    "left_in_eval": "_differentiating",
    "quiet": "_after_forward",
    "replicas": "_replicate _transfer _after_forward",
}


class Fault(Exception):
    pass


def fail(*args, **kwargs):
    raise Fault


def program():
    """It passes through each of the tracer's hooks, in both tiers, and ends in an error of its own."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 4))
    attention = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval().requires_grad_(False)
    model.load_state_dict(model.state_dict())
    optimizer, scaler = adam(model), torch.amp.GradScaler("cpu")
    scheduler, seen = torch.optim.lr_scheduler.StepLR(optimizer, 2), []

    def closure():
        optimizer.zero_grad()
        x = torch.autograd.Variable(torch.randn(3, 4), requires_grad=True)
        model.train()
        with torch.inference_mode():
            seen.append(attention(x[None]))
        output = checkpoint(model, x, use_reentrant=True) + x
        loss = output.mul_(2).square().mean() + output.detach().mean()
        scaler.scale(loss).backward()
        seen.extend([loss.item(), model[0].bias.grad.clone()])

    for step in range(5):
        if step == 1:
            optimizer.step(closure)
            continue
        closure()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        if step == 0:
            seen.append(torch.compile(torch.sin, backend="eager")(torch.ones(1)))
            torch.utils.swap_tensors(torch.ones(1), torch.zeros(1))
    state = [seen, model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()]
    raise LookupError(state)


def result(context):
    with pytest.raises(LookupError) as raised, context:
        program()
    return plain(raised.value.args[0])


@pytest.fixture(scope="module")
def expected():
    result(Tracer())  # torch patches itself when it is first used
    with without_collector():
        yield result(nullcontext())


@pytest.mark.parametrize("watcher", WATCHERS, ids=lambda each: each.__name__)
def test_a_watcher_that_raises_at_any_entry_point(watcher, expected, monkeypatch):
    before = process_state()
    for name in (each for each in ENTRY_POINTS if each in vars(watcher)):
        with monkeypatch.context() as patches:
            patches.setattr(watcher, name, fail)
            if name == "on_call":  # the program need not make the calls that it wants
                patches.setattr(watcher, "calls", None)
            assert result(tracer := Tracer()) == expected, name
        assert any("Fault" in gap for gap in tracer.trace.gaps), name
    assert changes(before) == []


@contextmanager
def tracing_with(action):
    """Show `action` each call by which the tracer's work begins: from a door, or from torch itself."""

    def hook(frame, event, argument):
        if (code := frame.f_code).co_filename.startswith(FOLDER) and not is_door(code):
            caller = frame.f_back
            ours = (each.f_code for each in outwards(caller) if each.f_code.co_filename.startswith(FOLDER))
            if all(map(is_door, islice(ours, 1))):
                action((code, caller.f_code))

    tracer, before = Tracer(), sys.gettrace()
    sys.settrace(hook)
    try:
        with tracer:
            yield
    finally:
        sys.settrace(before)


def is_door(code):
    return code.co_name in DOORS.get(Path(code.co_filename).stem, "").split()


@pytest.mark.slow
def test_any_function_that_raises(expected):
    """It finds them by running, so a hook that is added later is tried too."""
    calls, before = {}, process_state()
    result(tracing_with(calls.setdefault))
    assert len(calls) > 40
    for call in calls:
        assert result(tracing_with(lambda now, call=call: now == call and fail())) == expected, call
        assert changes(before) == [], call


@pytest.mark.parametrize(
    "broken", [(Ledger, "optimizer_record"), (Ledger, "take_stock"), (Bookkeeper, "start")]
)
def test_a_run_still_ends_after_its_steps(broken, monkeypatch):
    model, steps = nn.Linear(2, 1), 0
    optimizer = adam(model)
    monkeypatch.setattr(*broken, fail)
    with pytest.raises(Stop, match="2 optimizer steps"), Tracer(stop_after=2):
        while (steps := steps + 1) < 5:
            model(torch.ones(2)).backward()
            optimizer.step()
    assert steps == 2


def test_a_fault_in_taking_over_from_an_earlier_trace(expected, monkeypatch):
    monkeypatch.setattr(Ledger, "inherit", fail)
    assert result(tracer := Tracer(earlier=Tracer())) == expected
    assert "Fault" in tracer.trace.gaps[0]


def test_a_fault_in_the_report_of_a_watched_block(expected, monkeypatch):
    monkeypatch.setattr(gradlint.api, "judge", fail)
    with pytest.raises(LookupError), gradlint.watch() as report:
        program()
    assert [each.code for each in report.findings] == ["GL005"]
    with pytest.raises(AssertionError, match="Fault"):
        report.assert_healthy()


def test_a_tracer_that_cannot_be_imported(tmp_path):
    """As with a release of torch that lacks something. It is imported inside the program's `import torch`."""
    text = """
    import sys
    sys.modules["gradlint.trace.tiers.switcher"] = None
    import torch
    print("went on")
    """
    write(tmp_path, {"a.py": text})
    done = command("run", "--no-lint", "a.py", cwd=tmp_path)
    assert done.stdout.startswith("went on") and "a bug in gradlint" in done.stdout + done.stderr
