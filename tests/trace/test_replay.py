"""A replay leaves the process, and the world, as they were."""

import http.server
import random
import signal
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from gradlint.core.finding import Span
from gradlint.trace import replay as replaying
from gradlint.trace import vault
from gradlint.trace.snapshot import CannotReplay

from .leftovers import Interrupt, changes, process_state, without_collector
from .runs import one_thread

SETUP = """
import os, random, shutil, subprocess, numpy as np, torch
from concurrent.futures import ThreadPoolExecutor
from torch import nn
import safetensors.torch, tokenizers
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
def namespace(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {"device": device, "__name__": "__main__"}
    exec(SETUP, variables)
    return variables


def replay(text, namespace):
    return replaying.replay(compile(text, "cell", "exec"), namespace, (), (), 3, lambda _: None, Span("cell"))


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
def test_everything_is_put_back_after_an_interrupt_at_any_moment(device, tmp_path, monkeypatch):
    """The timer counts processor time, since the replay's own time limit takes the wall clock's."""
    monkeypatch.chdir(tmp_path)
    cell = "log.append(1); data *= 2; teacher.bias.data.add_(1); model.eval()" + TRAIN
    namespace, moments, endings = {"device": device, "__name__": "__main__"}, random.Random(0), set()

    def program(interrupt):
        interrupt.after(moments.uniform(0, duration))
        endings.add(replay(cell, namespace).ending)

    with without_collector(), one_thread():
        exec(SETUP, namespace)
        replay(cell, namespace)  # for its imports
        start = time.process_time()
        replay(cell, namespace)
        duration = time.process_time() - start
        for trial in range(400):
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


def test_a_write_that_was_not_seen_is_still_named(namespace, tmp_path):
    with open(tmp_path / "open.log", "w") as namespace["handle"]:
        (said,) = replay("step(); print(1, file=handle, flush=True)", namespace).not_undone
    assert said.endswith("open.log`")


def limit_room(monkeypatch, memory, disk):
    monkeypatch.setattr(vault.psutil, "virtual_memory", lambda: SimpleNamespace(available=memory))
    monkeypatch.setattr(vault.shutil, "disk_usage", lambda _: SimpleNamespace(free=disk))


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


def test_frozen_weights_are_not_copied_and_nothing_is_kept_on_the_device(namespace, monkeypatch):
    namespace["large"] = nn.Linear(2000, 2000).requires_grad_(False).to(namespace["device"])
    kept, restore = [], vault.Vault.restore
    monkeypatch.setattr(vault.Vault, "restore", lambda self: (kept.extend(self._copies), restore(self)))
    replay(TRAIN, namespace)
    assert {copy.device.type for _, copy in kept} == {"cpu"}
    assert namespace["large"].weight.data_ptr() not in {original.data_ptr() for original, _ in kept}


@pytest.mark.parametrize(
    ("cell", "says"),
    [
        ("open('notes.txt', 'w')", "overwriting"),
        ("open('new.txt', 'w').close(); os.replace('new.txt', 'notes.txt')", "overwriting"),
        ("os.remove('notes.txt')", "deleting"),
        ("shutil.rmtree('.')", "deleting"),
        ("subprocess.run(['rm', 'notes.txt'])", "shell command"),
        ("os.system('rm notes.txt')", "shell command"),
        ("torch.save(model.state_dict(), 'notes.txt')", "checkpoint"),
        ("from safetensors.torch import save_file; save_file({'a': data}, 'notes.txt')", "checkpoint"),
        ("import transformers; transformers.GPT2Config().save_pretrained('.')", "checkpoint"),
        ("import tokenizers as t; t.Tokenizer(t.models.BPE()).save('notes.txt')", "data file"),
        ("pandas.DataFrame({'a': [1]}).to_parquet('notes.txt')", "data file"),
        ("pyarrow.feather.write_feather(pyarrow.table({'a': [1]}), 'notes.txt')", "data file"),
        ("torch.jit.script(teacher).save('notes.txt')", "data file"),
        ("ThreadPoolExecutor().submit(torch.save, data, 'notes.txt').result()", "checkpoint"),
        ("for _ in range(99):\n    try:\n        step()\n    except:\n        continue", "4 optimizer steps"),
        ("while True: model(data).mean().backward()", "8 backward passes"),
        ("import time; time.sleep(30)", "1 seconds with no optimizer step"),
    ],
)
def test_it_stops_in_time(cell, says, namespace, tmp_path, monkeypatch):
    if "pandas" in cell or "pyarrow" in cell:
        pytest.importorskip("pyarrow")
        exec("import pandas, pyarrow.feather, pyarrow.parquet", namespace)
    if "sleep" in cell:
        monkeypatch.setattr(replaying, "MOST_IDLE_SECONDS", 1)
    (tmp_path / "notes.txt").write_text("hours of work")
    assert says in replay(cell, namespace).ending
    assert (tmp_path / "notes.txt").read_text() == "hours of work"
    assert not (tmp_path / "config.json").exists()


def test_downloads_go_through_and_uploads_do_not():
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.command)
            self.send_response(200)
            self.end_headers()

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cell = "from urllib.request import *; o = build_opener(ProxyHandler({}))\n"
        cell += "o.open(url); o.open(url, b'weights')"
        outcome = replay(cell, {"url": f"http://127.0.0.1:{server.server_port}"})
        server.shutdown()
    assert (outcome.ending, requests) == ("was stopped before an upload", ["GET"])


def test_it_says_what_it_could_not_undo(namespace):
    namespace["batches"] = iter(range(5))
    taken, written = replay("with open('log', 'a') as f: print(next(batches), file=f)", namespace).not_undone
    assert ("`batches`" in taken, "log`" in written) == (True, True)
