"""The layout and the README say what is true."""

import ast
import re
import shutil

from support import CASES, ROOT, gradlint

LAYERS = ["core", "sources", "syntax", "analysis", "checks", "fixes", "lint", "trace", "confirm", "report"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_each_package_imports_only_those_above_it():
    for position, layer in enumerate(LAYERS):
        allowed = {"core", "trace"} if layer == "trace" else set(LAYERS[: position + 1])
        used = [name for path in (ROOT / "gradlint" / layer).rglob("*.py") for name in imports(path)]
        assert {name[1] for name in used if name[0] == "gradlint"} <= allowed, layer
        assert any(name[0] == "torch" for name in used) == (layer == "trace"), layer


def test_the_finding_in_the_readme_is_real(tmp_path):
    shutil.copytree(CASES / "generate-opaque-model/broken", tmp_path, dirs_exist_ok=True)
    shown = re.search(r"```\n(GL.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert gradlint(cwd=tmp_path).stdout.startswith(shown)
