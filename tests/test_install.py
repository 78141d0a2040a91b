"""Installed away from the checkout: from a wheel, from a git URL, and by pre-commit."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from lint.samples import FROZEN
from server.editor import Editor
from support import CASES, ROOT, write

pytestmark = pytest.mark.xdist_group("install")
USERS_TESTS = """
import sys
import gradlint, lightning, pytest, torch, transformers
from gradlint.integrations import lightning as for_lightning, transformers as for_transformers

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def forward(self, x):
        return {"loss": self.layer(x).sum().mul(torch.nan)}
    def training_step(self, batch):
        return self(**batch)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

DATA = [{"x": torch.ones(2)}] * 8

def test_the_fixture(assert_trains):
    assert gradlint.__file__.startswith(sys.prefix)
    with assert_trains(layer := torch.nn.Linear(2, 1), "weight", "bias", step=False):
        layer(torch.ones(2)).backward()

def test_that_forgets_to_clear():
    optimizer = torch.optim.SGD((layer := torch.nn.Linear(2, 1)).parameters())
    for _ in range(3):
        layer(torch.ones(2)).backward()
        optimizer.step()

def test_trainer():
    args = transformers.TrainingArguments(max_steps=4, use_cpu=True, save_strategy="no")
    callbacks = [for_transformers.GradlintCallback()]
    with pytest.raises(gradlint.TrainingStopped, match="GL111"):
        transformers.Trainer(Model(), args, train_dataset=DATA, callbacks=callbacks).train()

def test_lightning():
    callbacks = [for_lightning.GradlintCallback()]
    trainer = lightning.Trainer(accelerator="cpu", max_steps=4, logger=False, callbacks=callbacks)
    with pytest.raises(gradlint.TrainingStopped, match="GL111"):
        trainer.fit(Model(), torch.utils.data.DataLoader(DATA))
"""


def run(*command, cwd, check=True, **env):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | env
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def commit(folder):
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "test", cwd=folder
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("gradlint", "rules"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", ".pre-commit-hooks.yaml"):
        shutil.copy(ROOT / name, folder)
    commit(folder)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("env")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, source, environment):
    """The folder of commands of an environment that has only gradlint and what it requires."""
    pip, requirement = environment / "bin/pip", f"git+{source.as_uri()}"
    if request.param == "wheel":
        run(pip, "wheel", "--no-deps", source, cwd=environment)
        (requirement,) = environment.glob("*.whl")
        assert requirement.stat().st_size < 3e6
    run(pip, "install", requirement, cwd=environment)
    yield environment / "bin"
    run(pip, "uninstall", "-y", "gradlint-torch", cwd=environment)


@pytest.fixture
def beside_libraries(installed, environment):
    """It also gets the tests' own libraries, but not the checkout, which a `.pth` among them adds."""
    link = next(environment.glob("lib/*/site-packages")) / "libraries.pth"
    link.write_text(sysconfig.get_path("purelib"))
    yield installed
    link.unlink()


def test_the_linter_needs_no_torch(installed, tmp_path):
    command = installed / "gradlint"
    for case in CASES.iterdir():
        project = tmp_path / case.name
        shutil.copytree(case / "broken", project / "src")
        is_decidable = "static = true" in (case / "case.toml").read_text()
        done = run(command, "src/", cwd=project, check=False)
        assert (done.returncode, done.stderr) == (is_decidable, "")
    refused = run(command, "run", "src/train.py", cwd=project, check=False)
    assert (refused.returncode, "pip install torch" in refused.stderr) == (2, True)
    magic = run(installed / "ipython", "--ext=gradlint", "-c", "%gradcheck", cwd=project, check=False)
    assert "pip install torch" in magic.stderr
    assert "the extra `server`" in run(command, "server", cwd=project, check=False).stderr


def test_the_server(beside_libraries, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(beside_libraries / "python"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    editor = Editor(tmp_path)
    assert editor.codes(editor.open(tmp_path / "a.py", FROZEN)) == ["GL401"]
    assert editor.leave() == 0


def test_the_plugin_and_the_callbacks(beside_libraries, tmp_path):
    write(tmp_path, {"test_user.py": USERS_TESTS})
    done = run(beside_libraries / "python", "-m", "pytest", "--gradlint", cwd=tmp_path, check=False)
    assert "1 failed, 3 passed" in done.stdout, done.stdout
    assert "FAILED test_user.py::test_that_forgets_to_clear" in done.stdout and "GL501" in done.stdout


@pytest.mark.parametrize(("twin", "status"), [("broken", 1), ("fixed", 0)])
def test_hook(twin, status, source, tmp_path):
    project = shutil.copytree(CASES / "grad-under-zero" / twin, tmp_path / "project")
    commit(project)
    hook = [
        sys.executable,
        "-m",
        "pre_commit",
        "try-repo",
        source,
        "--files",
        "scripts/pretrain.sh",
        "toy.py",
    ]
    done = run(*hook, cwd=project, check=False, PRE_COMMIT_HOME=str(tmp_path / "cache"))
    assert done.returncode == status, done.stdout
    assert ("GL402" if status else "Passed") in done.stdout
