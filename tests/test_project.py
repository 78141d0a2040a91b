"""The layout and the README say what is true."""

import ast
import re
import shutil
from graphlib import TopologicalSorter

from support import CASES, ROOT, gradlint

from gradlint import checks
from gradlint.core.catalog import rules

LAYERS = ["core", "sources", "syntax", "analysis", "checks", "fixes", "lint", "trace", "confirm", "report"]
ROOMS = ["domain", "python", "libraries", "driver"]  # of analysis
TRACE_ROOMS = [
    *("startup", "lines", "hooks", "records", "provenance", "run", "keepers", "symptoms", "tiers", "phases"),
    *("tracer", "state", "replay"),
]


def test_each_room_of_the_tracer_imports_only_those_above_it():
    folder = ROOT / "gradlint/trace"
    for path in set(folder.rglob("*.py")) - {folder / "__init__.py"}:
        position = TRACE_ROOMS.index(path.relative_to(folder).with_suffix("").parts[0])
        used = {name[2] for name in imports(path) if name[:2] == ["gradlint", "trace"]}
        assert used <= set(TRACE_ROOMS[: position + 1]), path


def test_each_room_of_the_analysis_imports_only_those_above_it():
    for position, room in enumerate(ROOMS):
        used = [name for path in (ROOT / "gradlint/analysis" / room).glob("*.py") for name in imports(path)]
        assert {name[2] for name in used if name[:2] == ["gradlint", "analysis"]} <= set(
            ROOMS[: position + 1]
        )
        reads_facts = any(name[:3] == ["gradlint", "core", "facts"] for name in used)
        assert reads_facts == (room in ("libraries", "driver")), room


def test_no_module_imports_itself_however_indirectly():
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "gradlint").rglob("*.py")
    }

    def module_of(name):
        return ".".join(name) if ".".join(name) in modules else ".".join(name[:-1])

    graph = {
        name: {*map(module_of, imports(path))} & modules.keys() - {name} for name, path in modules.items()
    }
    assert len(list(TopologicalSorter(graph).static_order())) == len(modules)


def test_each_rule_of_the_linter_has_a_check_in_a_file_of_its_own():
    linted = {code: rule for code, rule in rules().items() if "linter" in rule.found_by and code > "GL1"}
    files = {code: check.find.__module__.rpartition(".")[2] for code, check in checks.CHECKS.items()}
    assert files == {code: f"{code}-{rule.name}".lower().replace("-", "_") for code, rule in linted.items()}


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
