"""The plugin in runs of pytest of its own."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support import ROOT, write

from gradlint.core import data

from .jobs import example

PROJECT = """
    import torch
    from torch import nn


    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2)

        def forward(self, x):
            return self.head(self.body(x))


    def train_step(model, penalty=lambda output: 0, whole=lambda loss: loss):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer.zero_grad()
        output = model(torch.randn(8, 4))
        whole(output.square().mean() + penalty(output)).backward()
        optimizer.step()


    def dead(output):
        return output.detach().abs().mean()


    def excused(output):
        return output.detach().abs().mean()  # noqa: GL101
"""
# Its first test imports torch.
TESTS = """
    import sys
    import unittest

    import pytest

    import gradlint


    def train(**options):
        from project import Classifier, dead, train_step

        train_step(options.pop("model", None) or Classifier(), **{"penalty": dead} | options)


    def cut(loss):
        return loss.detach()


    def test_fails_on_a_dead_term():
        train()


    def test_fails_after_an_expected_error():
        with pytest.raises(KeyError):
            {}[0]
        train()


    def test_fails_outside_a_watched_block():
        with gradlint.watch():
            pass
        train()


    def test_fails_by_itself():
        train(whole=cut)


    def test_fails_once_under_the_fixture(assert_trains):
        from project import Classifier

        with assert_trains(model := Classifier(), "head"):
            train(model=model)


    class TestCase(unittest.TestCase):
        def test_fails_as_a_test_case(self):
            train()

        def test_expects_an_error_as_a_test_case(self):
            with self.assertRaises(ZeroDivisionError):
                train()
                1 / 0


    def test_healthy():
        train(penalty=lambda output: output.abs().mean())


    def test_suppressed():
        from project import excused

        train(penalty=excused)


    def test_ignored_by_the_settings():
        train(penalty=lambda output: (output.sum() * 0).sqrt())


    @pytest.mark.no_gradlint
    def test_opted_out():
        train()


    def test_only_back_propagates():
        from project import Classifier, dead, torch

        output = Classifier()(torch.ones(4))
        (output.sum() + dead(output)).backward()


    def test_expects_an_error():
        with pytest.raises(RuntimeError, match="does not have a grad_fn$"):
            train(whole=cut)


    def test_catches_an_error():
        try:
            train(whole=cut)
        except RuntimeError:
            pass


    def test_watches_a_fault():
        with gradlint.watch() as report:
            train()
        assert [each.code for each in report.findings] == ["GL101"]


    def test_skipped():
        train()
        pytest.skip()


    def test_forgets_the_with(assert_trains):
        from project import Classifier

        assert_trains(Classifier(), "head")


    def test_libcst_is_not_needed():
        assert "libcst" not in sys.modules
"""


def run_pytest(folder, *options):
    """The plugin comes through the entry point that pyproject.toml declares, and no others are loaded."""
    ((name, module),) = data.toml(ROOT / "pyproject.toml")["project"]["entry-points"]["pytest11"].items()
    metadata = {
        "METADATA": "Name: gradlint-torch\nVersion: 0\n",
        "entry_points.txt": f"[pytest11]\n{name} = {module}",
    }
    write(folder / "site/gradlint_torch-0.dist-info", metadata)
    path = os.pathsep.join(map(str, (folder / "site", ROOT, folder)))
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-p", name, "--strict-markers", "--junitxml=tests.xml", *options],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )


def failures(folder):
    cases = ElementTree.parse(folder / "tests.xml").iter("testcase")
    return {
        case.get("name"): each.text for case in cases for each in case if each.tag in ("failure", "error")
    }


@pytest.mark.parametrize("workers", [[], pytest.param(["-p", "xdist", "-n", "2"], marks=pytest.mark.slow)])
def test_tracing_every_test(workers, tmp_path):
    files = {"project.py": PROJECT, "test_all.py": TESTS, "gradlint.toml": 'ignore = ["GL111"]'}
    write(tmp_path, {**files, "test_training.py": example("pytest.md", "assert_trains")})
    done = run_pytest(tmp_path, "--gradlint", *workers, "test_all.py", "test_training.py")
    failed = failures(tmp_path)
    assert "not used in a `with`" in failed.pop("test_forgets_the_with"), done.stdout
    assert "does not require grad" in failed.pop("test_fails_by_itself")
    assert "Captured gradlint call" in done.stdout and done.stdout.count("GL101 error, confirmed") == 1
    assert sorted(failed) == [
        "test_fails_after_an_expected_error",
        "test_fails_as_a_test_case",
        "test_fails_on_a_dead_term",
        "test_fails_once_under_the_fixture",
        "test_fails_outside_a_watched_block",
    ], done.stdout
    for text in failed.values():
        assert text.count("GL101 warning, confirmed") == 1 and "project.py:23" in text and "learning" in text
    assert "gradlint judged the training in 7 tests\n" in done.stdout
    assert "6 failed, 12 passed, 1 skipped, 1 error" in done.stdout


@pytest.mark.slow
def test_without_the_option_only_the_fixture_judges(tmp_path):
    write(tmp_path, {"project.py": PROJECT, "test_all.py": TESTS})
    write(tmp_path, {"test_training.py": example("pytest.md", "assert_trains")})
    assert "gradlint judged" not in run_pytest(tmp_path).stdout
    assert sorted(failures(tmp_path)) == [
        "test_fails_by_itself",
        "test_fails_once_under_the_fixture",
        "test_forgets_the_with",
    ]


@pytest.mark.parametrize(
    ("options", "unwanted"),
    [
        ([], ("torch", "libcst", "click", "gradlint.api")),
        (["--gradlint", "-p", "xdist", "-n", "1"], ("torch", "libcst")),
    ],
)
def test_it_imports_nothing_until_it_is_used(options, unwanted, tmp_path):
    test = f"""
        import sys

        def test_modules():
            assert "gradlint.integrations.pytest_plugin" in sys.modules
            assert not sys.modules.keys() & {unwanted}
    """
    write(tmp_path, {"test_modules.py": test})
    done = run_pytest(tmp_path, *options)
    assert done.returncode == 0, done.stdout


def test_bad_settings_are_named_before_any_test_runs(tmp_path):
    write(tmp_path, {"gradlint.toml": "ignor = []"})
    done = run_pytest(tmp_path, "--gradlint")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "did you mean `ignore`" in done.stderr
