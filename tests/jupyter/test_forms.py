"""`--on`, `--off`, `--state`, help, failures and edits, in one real kernel that is sent cell ids."""

import pytest
from jupyter_client.manager import start_new_kernel

SETUP = """import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.ones(2)"""
PROBE = """import sys, torch
from torch.optim.optimizer import _global_optimizer_post_hooks as after, _global_optimizer_pre_hooks as before
def _hooks():
    hooks = torch.nn.modules.module._global_forward_pre_hooks, before, after, sys.meta_path
    patches = torch.autograd.backward, torch.overrides.has_torch_function, dict(vars(torch.nn.Parameter))
    return [*map(len, hooks), *patches, torch._C._len_torch_function_stack()]
torch.optim.SGD([torch.ones(1)]).step()
sys.is_clean, sys.started = lambda hooks=_hooks, was=_hooks(): hooks() == was, []
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and sys.started.append(event))"""
HEALTHY = "model(x).backward()\noptimizer.step()\noptimizer.zero_grad()"
FAULTY = "loss = model(x).detach().requires_grad_()\nloss.backward()\noptimizer.step()"


class Kernel:
    def __init__(self, folder):
        self.manager, self.client = start_new_kernel(cwd=folder, startup_timeout=120)
        self.client.execute_interactive("", silent=True, timeout=120)  # drops late replies to the start

    def __call__(self, code, id=None, deleted=(), **options):
        """All that the cell shows, as text. It is interrupted once it prints "interrupt me"."""
        content = {"code": code, "silent": False, "store_history": True, "stop_on_error": False, **options}
        request = self.client.session.msg(
            "execute_request", content, metadata={"cellId": id, "deletedCells": deleted}
        )
        self.client.shell_channel.send(request)
        parts = []
        while (told := self.client.get_iopub_msg(timeout=120)["content"]).get("execution_state") != "idle":
            parts.append(told.get("text") or told.get("data", {}).get("text/plain") or told.get("evalue", ""))
            if "interrupt me" in parts[-1]:
                self.manager.interrupt_kernel()
        reply = self.client.get_shell_msg(timeout=120)["content"]
        self.name = f"In[{reply['execution_count']}]"
        return "".join([*parts, *(page["data"]["text/plain"] for page in reply.get("payload", ()))])

    def peek(self, expression):
        """Asked between cells, with no event fired."""
        return self(f"print({expression})", silent=True).strip()


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    kernel(f"exec({PROBE!r}, {{}})", silent=True)
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


@pytest.fixture
def run(started):
    started("import sys; sys.last_traceback = None; sys.started.clear(); get_ipython().reset()", silent=True)
    started(SETUP)
    started("%load_ext gradlint")
    yield started
    started("%unload_ext gradlint")
    assert started.peek("sys.is_clean()") == "True"


def test_on_speaks_only_of_what_a_cell_confirms(run):
    assert run("%gradcheck --on").startswith("gradcheck: tracing every cell")
    assert run("print(sys.is_clean())") == "False\n"
    assert run("y = model(x)") == run(HEALTHY) == ""
    assert "gradcheck" not in run("undefined")
    assert run.peek("sys.started, sys.is_clean()") == "[] True"
    said = run(FAULTY)
    assert "error, confirmed" in said
    assert f"--> {run.name}:1:8" in said
    assert run(HEALTHY) == ""
    said = run("%%capture\n\nz = model(x).detach()\nz.backward()")
    assert said.count("GL101") == 1
    assert f"--> {run.name}:3:5" in said
    assert run("%gradcheck --off\nprint(sys.is_clean())").endswith("every cell.\nTrue\n")
    assert run(FAULTY) == ""


def test_on_gets_along_with_the_other_forms(run):
    assert "error, confirmed" in run(f"%gradcheck --on\n{FAULTY}")
    for code in ("%gradcheck", "pass\n%gradcheck", f"%%gradcheck\n{FAULTY}"):
        said = run(code)
        assert (said.count("error, confirmed"), said.count("Traced 1 backward pass")) == (1, 1)
    assert "Traced" not in run("pass\n%gradcheck --state model")
    run("print('interrupt me', flush=True)\nwhile True:\n    model(x).backward()")
    assert run.peek("sys.is_clean()") == "True"
    assert run("print(sys.is_clean())\n%unload_ext gradlint\nprint(sys.is_clean())") == "False\nTrue\n"


def test_state(run):
    run("import types\ntrainer = types.SimpleNamespace(models={'a b': model})")
    run("model[0].requires_grad_(False)\nmodel(x).backward()")
    said = run("%gradcheck --state trainer.models['a b']  # now")
    assert said.startswith("gradcheck: reading the parameters of `trainer.models['a b']`")
    assert "frozen" in said and "learning" in said and "To see" not in said
    said = run("optimizer.zero_grad()\n%gradcheck --state model")
    assert "○ 2 trainable" in said and "`SGD` holds 2 of 2" in said and "To see which get a gradient" in said
    assert "cannot find `modle`: NameError" in run("%gradcheck --state modle")
    assert "`optimizer` is not a model: its type is `SGD`" in run("%gradcheck --state optimizer")
    assert "without other options" in run("%gradcheck --on --steps 2")


@pytest.mark.parametrize("asked", ["%gradcheck?", "%%gradcheck?"])
def test_help_covers_every_form(asked, run):
    said = run(asked)
    assert all(form in said for form in ("alone in a cell", "%%gradcheck", "--on", "--off", "--state model"))


def test_a_failure_is_explained_beside_findings_elsewhere(run):
    run(FAULTY)
    run("cut = getattr(model(x), 'de' + 'tach')()\ncut.backward()")
    failed = run.name
    run("print(cut)")
    run("%gradcheck --cell 99")
    said = run("%gradcheck")
    assert said.count("error, confirmed") == 2
    assert f"The replay of {failed} raised RuntimeError" in said


def test_cells_count_as_they_last_ran(run):
    run("cut = model(x).detach()\ncut.backward()", id="first")
    run(FAULTY, id="second")
    run("# " + FAULTY.replace("\n", "\n# "), id="second")
    said = run(f"%gradcheck\n{HEALTHY}", id="first")
    assert "No fault found" in said
    edited = run.name
    assert run("%gradcheck").startswith(f"gradcheck: replaying {edited} for")


TWO_MODELS = """enc, head, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
opt, opt2 = torch.optim.SGD([*enc.parameters(), *head.parameters()]), torch.optim.SGD(other.parameters())"""
EPOCHS = "for epoch in range(3):\n    loss = {}.sum()\n    {opt}.zero_grad(), loss.backward(), {opt}.step()"
CUT = EPOCHS.format("head(enc(x).detach())", opt="opt")


@pytest.mark.parametrize("ids", [("a", "b"), (None, "b"), (None, None)])
def test_another_cell_with_the_same_variables_is_no_edit(ids, run):
    run(TWO_MODELS)
    run(CUT, id=ids[0])
    run(EPOCHS.format("other(x)", opt="opt2"), id=ids[1])
    assert "GL101 warning, confirmed" in run("%gradcheck")
    run(CUT.replace(".detach()", ""), id=ids[0])
    assert "No fault found" in run("%gradcheck")


def test_a_fault_that_only_a_run_showed_is_not_forgotten(run):
    run(TWO_MODELS)
    run(CUT.replace("enc(x).detach()", "getattr(enc(x), 'de' + 'tach')()"), id="a")
    assert "GL101 warning, confirmed" in run("%gradcheck")
    run(EPOCHS.format("other(x)", opt="opt2"), id="b")
    assert "GL101 warning, confirmed" in run("%gradcheck")


def test_a_mended_copy_counts_once_the_faulty_cell_is_deleted(run):
    run(TWO_MODELS)
    run(f"%gradcheck\n{CUT}", id="a")
    run(CUT.replace(".detach()", ""), id="b")
    assert "GL101 warning, confirmed" in run("%gradcheck")
    assert "No fault found" in run("%gradcheck", id="c", deleted=["a"])


def test_a_failure_outside_training_is_not_replayed(run):
    run("model(x)\nopen('missing.csv')")
    assert "linting only" in run("%gradcheck")
    run(HEALTHY)
    trained = run.name
    run("open('missing.csv')")
    assert run("%gradcheck").startswith(f"gradcheck: replaying {trained} for")


def test_magics_in_a_replayed_cell(run):
    run(f"%load_ext autoreload\n%env WHO=me\n{HEALTHY}")
    assert "ran to its end" in run("%gradcheck")
    run(f"%cd .\n{HEALTHY}")
    said = run("%gradcheck")
    assert "stopped before `%cd`" in said
    assert "Put `%gradcheck` at the top of the cell" in said


def test_a_freeze_that_is_written_as_a_phase_passes_in_a_replay(run):
    run(
        "model.requires_grad_(True)\nfor step in range(8):\n    if step >= 2:\n"
        "        model[0].requires_grad_(False)\n"
        "    optimizer.zero_grad(), model(x).backward(), optimizer.step()"
    )
    assert "No fault found" in run("%gradcheck --steps 7")


NET = """class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    def forward(self, x):
        return self.head(self.body(x).detach())"""
MENDED = NET.replace(".detach()", "")
MAKE = "net = {}\nopt = torch.optim.SGD(net.parameters())"
TRAIN = EPOCHS.format("net(x)", opt="opt")


@pytest.mark.parametrize("made", ["Net()", "torch.nn.Sequential(Net())"])
def test_a_mended_class_needs_a_new_model(made, run):
    run(NET, id="class")
    old = run.name
    run(MAKE.format(made), id="make")
    maker = run.name
    run(TRAIN, id="train")
    run(f"# only a comment\n{NET}", id="class")
    assert "has changed" not in run("%gradcheck")
    run(MENDED, id="class")
    hint = f"{run.name} has changed `Net`, but `net` still uses the old one of {old}."
    hint += f" Make it again (run {maker})"
    for check in ("%gradcheck", f"%gradcheck\n{TRAIN}", f"%gradcheck --on\n{TRAIN}"):
        said = run(check, id="train" if TRAIN in check else None)
        assert said.index(hint) < said.index("GL101")
    run(MAKE.format(made), id="make")
    said = run("%gradcheck")
    assert "No fault found" in said and "has changed" not in said


def test_an_old_base_class_and_an_old_function_are_named(run):
    run(f"{NET}\ndef loss_of(y):\n    return y.sum()")
    run("class Child(Net):\n    pass")
    child = run.name
    run(MAKE.format("Child()") + "\njob = {'loss': loss_of}")
    maker = run.name
    run(f"{MENDED}\ndef loss_of(y):\n    return y.mean()")
    said = run("%gradcheck\n" + EPOCHS.format("job['loss'](net(x))", opt="opt"))
    assert "`Net`, but `Child`, `net` still use" in said and f"(run {child}, then {maker})" in said
    assert "`loss_of`, but `job` still uses" in said


def test_the_cell_of_the_old_class_is_not_one_to_run_again(run):
    layer = "class Net(torch.nn.Linear):\n{}    def forward(self, x):\n        return super().forward(x)"
    run(layer.format("    @torch.no_grad()\n") + "\n" + MAKE.format("Net(2, 1)"), id="a")
    old = run.name
    run(layer.format(""), id="b")
    assert f"`net` still uses the old one of {old}. Make it again, and" in run(f"%gradcheck\n{TRAIN}")


def test_an_old_class_that_is_meant_or_not_in_use_is_not_named(run):
    run(NET)
    run("class Net(Net):\n    def extra(self):\n        pass")
    run(MAKE.format("Net()"))
    assert "has changed" not in run(f"%gradcheck\n{TRAIN}")
    run(MENDED)
    assert "has changed" not in run(f"%gradcheck\n{HEALTHY}")
