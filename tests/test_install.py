"""Installed away from the checkout and without torch: from a wheel, from a git URL, and by pre-commit."""

import os
import shutil
import subprocess
import sys

import pytest
from support import CASES, ROOT

pytestmark = pytest.mark.xdist_group("install")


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


def test_wheel_and_git_url(source, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip, command = tmp_path / "env/bin/pip", tmp_path / "env/bin/gradlint"
    run(pip, "wheel", "--no-deps", source, cwd=tmp_path)
    run(pip, "install", "--no-compile", "pytest", cwd=tmp_path)
    for requirement in (next(tmp_path.glob("*.whl")), f"git+{source.as_uri()}"):
        run(pip, "install", requirement, cwd=tmp_path)
        for case in CASES.iterdir():
            project = tmp_path / "projects" / case.name
            shutil.copytree(case / "broken", project / "src", dirs_exist_ok=True)
            is_decidable = "static = true" in (case / "case.toml").read_text()
            done = run(command, "src/", cwd=project, check=False)
            assert (done.returncode, done.stderr) == (is_decidable, "")
        refused = run(command, "run", "src/train.py", cwd=project, check=False)
        assert (refused.returncode, "pip install torch" in refused.stderr) == (2, True)
        magic = run(
            tmp_path / "env/bin/ipython", "--ext=gradlint", "-c", "%gradcheck", cwd=project, check=False
        )
        assert "pip install torch" in magic.stderr
        assert "the extra `server`" in run(command, "server", cwd=project, check=False).stderr
        plugin = run(tmp_path / "env/bin/pytest", "--gradlint", cwd=tmp_path / "projects", check=False)
        assert "--gradlint: tracing needs PyTorch" in plugin.stderr
        run(pip, "uninstall", "-y", "gradlint-torch", cwd=tmp_path)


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
