"""A torch that is too old is refused before anything runs."""

import pytest
import torch
from support import gradlint as command
from support import write

import gradlint


@pytest.mark.parametrize("version", ["1.13.1", "2.5.1+cu121"])
def test_an_imported_torch_that_is_too_old(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.6 or later") as error, gradlint.watch():
        pytest.fail("the block ran")
    assert version in str(error.value)


@pytest.mark.parametrize("version", ["2.6.0a0+git1234", "2.10.0", "3.0"])
def test_later_releases_are_traced(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with gradlint.watch() as report:
        torch.nn.Linear(1, 1)(torch.ones(1)).backward()
    report.assert_healthy()


def test_an_installed_torch_that_is_too_old(tmp_path):
    metadata = {"site/torch-2.5.1.dist-info/METADATA": "Name: torch\nVersion: 2.5.1"}
    write(tmp_path, {**metadata, "a.py": "print('it ran')"})
    done = command("run", "a.py", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    assert (done.returncode, done.stdout) == (2, "")
    assert "needs PyTorch 2.6 or later, and 2.5.1 is installed" in done.stderr
