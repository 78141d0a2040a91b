"""A replay leaves the process as it was."""

import os
import random
import signal
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import write
from torch import nn

from gradlint.trace.replay import copies
from gradlint.trace.replay.halt import CannotReplay

from ..leftovers import Interrupt, changes, process_state
from ..runs import one_thread
from .replaying import replay

SETUP = """
import os, random, numpy as np, torch
from torch import nn
model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)).to(device)
teacher = nn.Linear(4, 4).requires_grad_(False).to(device)
optimizer = torch.optim.AdamW(model.parameters())
scheduler, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.amp.GradScaler(device)
data, table, log, best = torch.randn(8, 4, device=device), np.zeros(2), [], {"loss": 1}
generator = torch.Generator(device)
def step():
    optimizer.zero_grad()
    noise = torch.rand(1, generator=generator, device=device) + random.random() + np.random.rand()
    scaler.scale(model(data + noise).mean()).backward()
    scaler.step(optimizer), scaler.update(), scheduler.step()
step()
"""
TRAIN = "\nwhile True:\n    step()"


@pytest.fixture
def namespace(device):
    variables = {"device": device, "__name__": "__main__"}
    exec(SETUP, variables)
    return variables


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.tolist(), value.dtype, value.device, value.requires_grad
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else repr(value)


def state(namespace):
    n = SimpleNamespace(**namespace)
    modules = [*n.model.modules(), n.teacher]
    return plain(
        [
            {name: id(value) for name, value in namespace.items()},
            [each.state_dict() for each in (n.model, n.teacher, n.optimizer, n.scheduler, n.scaler)],
            [(m, m.training, len(m._forward_hooks)) for m in modules],
            [(id(p), p, p.grad, len(p._backward_hooks or ())) for m in modules for p in m.parameters()],
            [n.data, n.table, n.log, n.best, n.generator.get_state(), torch.is_grad_enabled()],
            [torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]],
            torch.cuda.get_rng_state_all() if n.device == "cuda" else [],
        ]
    )


@pytest.mark.parametrize(
    "cell",
    [
        "log.append(1); best['loss'] = 0; data = data * 2; fresh = 1; table += 1" + TRAIN,
        "data *= 2; teacher.weight.data.mul_(0.5); nn.init.normal_(teacher.bias); del log" + TRAIN,
        "teacher.requires_grad_(True); model.insert(0, teacher)\n"
        "optimizer.add_param_group({'params': teacher.parameters()}); scheduler.base_lrs.append(1)" + TRAIN,
        "model.double().eval(); model.cpu(); torch.set_grad_enabled(False)",
        "model.register_forward_hook(print); model[0].weight.register_hook(print); step(); 1 / 0",
        "from peft import *; model = get_peft_model(model, LoraConfig(target_modules=['0']))\n"
        "optimizer = torch.optim.AdamW(model.parameters())" + TRAIN,
        "nn.utils.parametrizations.weight_norm(model[0]); step(); raise KeyboardInterrupt",
    ],
    ids=["variables", "frozen weights", "unfreezing", "conversion", "hooks", "peft", "interrupt"],
)
def test_everything_is_put_back(cell, namespace):
    before = state(namespace)
    outcome = replay(cell, namespace)
    assert state(namespace) == before
    assert outcome.not_undone == []
    assert ("3 optimizer steps" in outcome.ending) == cell.endswith(TRAIN), outcome.ending


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.slow
def test_everything_is_put_back_after_an_interrupt_at_any_moment(device):
    """The timer counts processor time, since the replay's own time limit takes the wall clock's."""
    cell = "log.append(1); data *= 2; teacher.bias.data.add_(1); model.eval()" + TRAIN
    namespace, moments, endings = {"device": device, "__name__": "__main__"}, random.Random(0), set()

    def program(interrupt):
        interrupt.after(moments.uniform(0, duration))
        endings.add(replay(cell, namespace).ending)

    with one_thread():
        exec(SETUP, namespace)
        replay(cell, namespace)  # for its imports
        start = time.process_time()
        replay(cell, namespace)
        duration = time.process_time() - start
        for trial in range(80):
            before, process = state(namespace), process_state()
            raised = Interrupt(signal.ITIMER_PROF, signal.SIGPROF).raised_by(program)
            assert signal.setitimer(signal.ITIMER_REAL, 0) == (0, 0), trial  # an alarm would end the process
            assert raised in ("nothing", "KeyboardInterrupt"), trial
            assert changes(process) == [], trial
            assert state(namespace) == before, trial
    assert "was interrupted" in endings


def test_a_model_that_only_a_closure_holds():
    def make():
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        return lambda: (model(torch.ones(2)).backward(), optimizer.step()), lambda: model.weight.tolist()

    step, weights = make()
    before = weights()
    assert replay(TRAIN, {"step": step}).trace.steps == 3
    assert weights() == before


def test_a_graph_from_before_the_replay_is_still_good(namespace):
    loss = namespace["model"](namespace["data"]).mean()
    weights = list(namespace["model"].parameters())
    before = torch.autograd.grad(loss, weights, retain_graph=True)
    replay(TRAIN, namespace)
    assert plain(torch.autograd.grad(loss, weights)) == plain(before)


def test_a_finished_lightning_fit_is_replayed_and_put_back(device, tmp_path):
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch, index):
            return self.layer(batch).mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def held():
        progress = trainer.fit_loop.state_dict(), trainer.max_epochs, trainer.state
        return plain([net.state_dict(), trainer.optimizers[0].state_dict(), progress])

    trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=1, default_root_dir=tmp_path)
    net, loader = Net(), torch.utils.data.DataLoader(torch.randn(5, 2))
    trainer.fit(net, loader)
    before = held()
    outcome = replay("trainer.fit(net, loader)", {"trainer": trainer, "net": net, "loader": loader})
    assert outcome.ending == "was stopped after 3 optimizer steps"
    assert held() == before


def test_an_older_graph_is_not_used_up(namespace):
    exec("older = model(data).square().mean()", namespace)
    assert replay("older.backward(); older += 1", namespace).ending == "ran to its end"
    namespace["older"].backward()


def test_the_process_is_put_back(namespace):
    def look():
        flags = torch.backends.cudnn.benchmark, torch.ones(1).device, torch.is_anomaly_enabled()
        python = list(sys.path), dict(os.environ), os.getcwd(), signal.getsignal(signal.SIGTERM)
        return flags, python, np.geterr(), nn.Linear.forward, hasattr(np, "mine"), process_state()

    exec("import signal, sys, warnings", namespace)
    before = look()
    cell = """
torch.backends.cudnn.benchmark = True; torch.set_default_device("meta"); torch.set_anomaly_enabled(True)
sys.path.append("x"); os.environ["X"] = "1"; os.chdir(".."); signal.signal(signal.SIGTERM, print)
np.seterr(all="raise"); np.mine = 1; nn.Linear.forward = None; warnings.simplefilter("error")
nn.modules.module.register_module_forward_hook(print)"""
    assert replay(cell, namespace).ending == "ran to its end"
    assert look() == before


def test_the_users_modules_are_put_back(tmp_path, monkeypatch):
    write(tmp_path, {"tally.py": "log = open('tally.log', 'w', 1)\ncount = 0", "later.py": ""})
    monkeypatch.syspath_prepend(tmp_path)
    import tally

    try:
        cell = "tally = __import__('tally'); tally.count += 1; tally.log.write('row\\n'); import later"
        assert replay(cell, {}).ending == "was stopped before importing `later` for the first time"
        assert (tally.count, (tmp_path / "tally.log").read_text()) == (0, "")
    finally:
        sys.modules.pop("tally").log.close()


def test_compiled_code_runs_eagerly(namespace):
    exec(
        "graphs = []; fast = torch.compile(model, backend=lambda graph, _: graphs.append(1) or graph)",
        namespace,
    )
    before = dict(torch._dynamo.utils.counters["stats"])
    outcome = replay(
        "while True:\n    (fast(data).detach() * model[3].bias).sum().backward(); optimizer.step()", namespace
    )
    assert outcome.trace.steps == 3
    assert torch._dynamo.utils.counters["stats"] == before


def limit_room(monkeypatch, memory, disk):
    monkeypatch.setattr(copies.psutil, "virtual_memory", lambda: SimpleNamespace(available=memory))
    monkeypatch.setattr(copies.shutil, "disk_usage", lambda _: SimpleNamespace(free=disk))


def test_without_memory_the_snapshot_goes_to_disk(namespace, monkeypatch):
    before = state(namespace)
    limit_room(monkeypatch, memory=0, disk=10**12)
    assert replay(TRAIN, namespace).trace.steps == 3
    assert state(namespace) == before


def test_it_does_not_start_without_room(namespace, monkeypatch):
    limit_room(monkeypatch, memory=0, disk=0)
    with pytest.raises(CannotReplay, match="neither in memory nor on disk"):
        replay(TRAIN, namespace)
    with pytest.raises(CannotReplay, match="second copy"):
        replay("net = build()", {"net": nn.Linear(2, 2)})


def test_frozen_weights_are_not_copied_and_no_copy_is_on_the_device(namespace, monkeypatch):
    namespace["large"] = nn.Linear(4, 1_000_000, bias=False).requires_grad_(False).to(namespace["device"])
    kept, copy = [], copies.Copies.of
    monkeypatch.setattr(copies.Copies, "of", lambda *args: kept.append(copy(*args)) or kept[-1])
    assert replay("large(data).mean(); large.weight[:2].float().T" + TRAIN, namespace).trace.steps == 3
    assert {each.device.type for each in kept} == {"cpu"}
    assert max(map(len, kept)) < 1_000_000


def test_large_arrays_are_put_back():
    data, buffer = np.full(70_000_000, 255, np.uint8), {"rows": np.zeros((3000, 3600)), "position": [0]}
    cell = "data //= 255; buffer['rows'][1000:] = 1; buffer['position'][0] = 1000"
    assert replay(cell, {"data": data, "buffer": buffer}).ending == "ran to its end"
    assert (data.min(), buffer["rows"].max(), buffer["position"]) == (255, 0, [0])


def test_it_does_not_start_beside_the_users_own_thread():
    done = threading.Event()
    thread = threading.Thread(target=lambda: done.wait(60))
    thread.start()
    try:
        with pytest.raises(CannotReplay, match="another thread"):
            replay("pass", {})
    finally:
        done.set()
        thread.join()
