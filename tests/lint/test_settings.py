"""Settings files, and the flags that stand for them."""

import shutil

import pytest
from lint.programs import read_cases
from lint.samples import FROZEN, NO_ZERO_GRAD, UNSETTLED, codes, found, invoke, report
from support import CASES, notebook, write

from gradlint import check

BOTH = {"a.py": FROZEN, "b.py": NO_ZERO_GRAD}
ZERO_SCRIPT = """
import torch
from transformers import AutoModelForCausalLM, TrainingArguments
arguments = TrainingArguments("out"{})
model = AutoModelForCausalLM.from_pretrained("m")
rows = model.get_input_embeddings().weight[:3].sum()
"""


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("", [], ["GL401", "GL501"]),
        ('select = ["GL4"]', [], ["GL401"]),
        ('select = ["gl501"]', [], ["GL501"]),
        ('ignore = ["grad-of-frozen"]', [], ["GL501"]),
        ('select = ["ALL"]\nignore = ["GL5"]', [], ["GL401"]),
        ('select = ["GL401", "GL5"]\nignore = ["GL4", "GL501"]', [], ["GL401"]),
        ('select = ["GL401"]\nignore = ["GL401"]', [], []),
        ("select = []", [], []),
        ('select = ["GL4"]\nignore = ["GL501"]', ["--select", "GL5"], ["GL501"]),
        ('select = ["GL4"]', ["--extend-select", "GL5"], ["GL401", "GL501"]),
        ('ignore = ["GL4"]', ["--ignore", "GL1, GL5"], []),
        ('ignore = ["GL4"]', ["--isolated"], ["GL401", "GL501"]),
        ('per-file-ignores = { "a.py" = ["GL"], "*.ipynb" = ["GL5"] }', [], ["GL501"]),
        ('per-file-ignores = { "!a.py" = ["ALL"] }', [], ["GL401"]),
        ("", ["--per-file-ignores", "b.py:GL4,b.py:GL5"], ["GL401"]),
    ],
)
def test_selection(text, flags, expected, tmp_path):
    write(tmp_path, {**BOTH, "gradlint.toml": text})
    assert codes(tmp_path, *flags) == expected


def test_an_unchecked_file_is_reported_unless_that_is_ignored(tmp_path):
    write(tmp_path, {"a.py": "def f(:"})
    assert codes(tmp_path, "--select", "GL2") == ["GL002"]
    assert codes(tmp_path, "--ignore", "GL002") == []


@pytest.mark.parametrize(("least", "count"), [("note", 4), ("possible", 3), ("warning", 2), ("error", 1)])
def test_min_severity(least, count, tmp_path):
    sometimes = FROZEN.replace("model.requires", "if input(): model.requires")
    files = {"a.py": FROZEN, "b.py": sometimes, "c.py": UNSETTLED, "d.ipynb": notebook("some prose here")}
    write(tmp_path, {**files, "gradlint.toml": f'min-severity = "{least}"'})
    assert len(report(tmp_path)) == count
    assert invoke(tmp_path, "b.py").exit_code == (least != "error")


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("pyproject.toml", b'[project]\nname = "x"\n[tool.gradlint]\nignore = ["GL4"]\n'),
        ("pyproject.toml", b'\xef\xbb\xbf[tool.gradlint]\r\nignore = [\r\n\t"GL4",\r\n]'),
        (".gradlint.toml", b'format = 1\nignore = ["GL4"]'),
        ("gradlint.toml", b'[tool.gradlint]\nignore = ["GL4"]'),
    ],
)
def test_settings_are_found_from_below_and_by_the_api(name, saved, tmp_path):
    write(tmp_path, {f"src/{file}": text for file, text in BOTH.items()})
    (tmp_path / name).write_bytes(saved)
    assert codes(tmp_path / "src") == codes(tmp_path) == ["GL501"]
    assert [finding.code for finding in check(tmp_path / "src")] == ["GL501"]


def test_the_nearest_settings_hold_however_a_file_is_reached(tmp_path):
    write(
        tmp_path, {**BOTH, **{f"inner/{name}": text for name, text in BOTH.items()}, "inner/old.py": FROZEN}
    )
    write(tmp_path, {"gradlint.toml": 'ignore = ["GL4"]'})
    write(tmp_path, {"inner/gradlint.toml": 'ignore = ["GL5"]\nexclude = ["old.py"]'})
    named = ["a.py", "b.py", "inner/a.py", "inner/b.py"]
    assert found(tmp_path) == found(tmp_path, *named) == ["b.py:6 GL501", "inner/a.py:4 GL401"]
    write(tmp_path, {"ci/other.toml": 'select = ["GL5"]\nexclude = ["./b.py"]'})
    assert found(tmp_path, "--config", "ci/other.toml") == ["inner/b.py:6 GL501"]


def test_another_tools_broken_pyproject_is_left_alone(tmp_path):
    write(tmp_path, {"a.py": FROZEN, "pyproject.toml": "[project\n"})
    assert codes(tmp_path) == codes(tmp_path, "a.py", "pyproject.toml") == ["GL401"]


@pytest.mark.parametrize(
    ("saved", "flags", "message"),
    [
        (b"slect = []", [], "there is no setting `slect`; did you mean `select`?"),
        (b"zero_stage = 3", [], "did you mean `zero-stage`?"),
        (b'ignore = ["GL2011"]', [], "there is no rule `GL2011`; did you mean `GL201`?"),
        (b"", ["--select", "G401"], "--select: there is no rule `G401`; did you mean `GL401`?"),
        (b'select = "GL2"', [], "`select`: expected a list"),
        (b'min-severity = "warn"', [], "did you mean `warning`?"),
        (b"zero-stage = 4", [], "expected 0, 1, 2, 3"),
        (b'force-exclude = "yes"', [], "expected true or false"),
        (b"library-versions.transformers = 4.4", [], "expected text in quotes"),
        (b'library-versions.transformer = "4"', [], "did you mean `transformers`?"),
        (b"format = 2", [], "has format 2, and this gradlint reads format 1"),
        (b"select = [", [], "gradlint.toml is not valid TOML"),
        ("select = []".encode("utf-16"), [], "must be saved as UTF-8"),
        (b'facts = ["gone.toml"]', [], "gone.toml: No such file"),
        (b"", ["--config", "gone.toml"], "gone.toml: No such file"),
        (b"", ["--per-file-ignores", "a.py"], "takes PATTERN:RULE"),
    ],
)
def test_a_mistake_is_named(saved, flags, message, tmp_path):
    (tmp_path / "gradlint.toml").write_bytes(saved)
    done = invoke(tmp_path, *flags)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize(
    "pattern", ["old", "old/", "src/old", "./src/old/", "src\\\\old", "src/*/a.py", "**/old/**", "/src/old"]
)
def test_exclude(pattern, tmp_path):
    write(tmp_path, {"src/old/a.py": FROZEN, "src/a.py": FROZEN, "venv/a.py": FROZEN, "src/._a.py": "\0"})
    write(tmp_path, {"gradlint.toml": f'extend-exclude = ["{pattern}"]'})
    assert found(tmp_path) == ["src/a.py:4 GL401"]
    assert found(tmp_path, "src/old/a.py") == ["src/old/a.py:4 GL401"]
    assert found(tmp_path, "--force-exclude", "src/old", "src/old/a.py") == []


def test_exclude_replaces_the_usual_ones(tmp_path):
    write(tmp_path, {"dist/a.py": FROZEN, "b.py": FROZEN, "env/conda-meta/history": "", "env/a.py": FROZEN})
    assert found(tmp_path, "--exclude", "b.py") == ["dist/a.py:4 GL401"]


def test_an_excluded_file_is_followed_and_not_reported(tmp_path):
    freeze = "def freeze(m):\n    m.requires_grad_(False)\n"
    show = "def show(m):\n    return [p.grad.norm() for p in m.parameters()]\n"
    script = FROZEN.replace("model.requires_grad_(False)", "import lib; lib.freeze(model); lib.show(model)")
    write(tmp_path, {"lib.py": freeze + show, "a.py": script})
    assert [each["severity"] for each in report(tmp_path)] == ["error", "error"]
    assert [(f["severity"], f["location"]["row"]) for f in report(tmp_path, "--exclude=lib.py")] == [
        ("error", 4)
    ]


def test_gitignore(tmp_path):
    write(tmp_path, {f"src/{name}.py": FROZEN for name in ("a", "gen_b", "gen_kept", "local")})
    write(tmp_path, {".gitignore": "gen_*\r\n!\n[z-a]\nx\\\n", "src/.gitignore": "!gen_kept.py"})
    write(tmp_path, {".git/info/exclude": "local.py", "src/gradlint.toml": ""})
    assert found(tmp_path) == found(tmp_path, "src") == ["src/a.py:4 GL401", "src/gen_kept.py:4 GL401"]
    assert len(report(tmp_path, "--no-respect-gitignore")) == 4


@pytest.mark.parametrize(
    "argument", ["", ", deepspeed=input()", ', deepspeed="ds.json"', ', deepspeed="no.json"']
)
def test_zero_stage_says_what_the_source_does_not(argument, tmp_path):
    write(tmp_path, {"a.py": ZERO_SCRIPT.format(argument), "ds.json": '{"zero_optimization": {"stage": 2}}'})
    assert invoke(tmp_path).exit_code == invoke(tmp_path, "--zero-stage", "2").exit_code == 0
    assert codes(tmp_path, "--zero-stage", "3") == ["GL801"]
    write(tmp_path, {"gradlint.toml": '\nzero-stage = { "*" = 2, "a.py" = 3 }'})
    (finding,) = report(tmp_path)
    place = finding["related"][-1]
    assert (finding["severity"], place["filename"], place["location"]["row"]) == (
        "error",
        str(tmp_path / "gradlint.toml"),
        1,
    )


def test_a_stage_in_the_code_stands(tmp_path):
    write(tmp_path, {"a.py": ZERO_SCRIPT.format(', deepspeed={"zero_optimization": {"stage": 2}}')})
    assert codes(tmp_path, "--zero-stage", "3") == []


def test_a_function_that_nothing_calls_is_only_possibly_under_zero(tmp_path):
    write(tmp_path, {"a.py": "def f(model):\n    return model.lm_head.weight.sum()\n"})
    assert [each["severity"] for each in report(tmp_path, "--zero-stage=3")] == ["possible"]


@pytest.mark.parametrize("stage", ["none", "0", "2"])
def test_zero_stage_overrides_the_launch(stage, tmp_path):
    shutil.copytree(CASES / "zero3-embedding/broken", tmp_path, dirs_exist_ok=True)
    assert codes(tmp_path) == ["GL801"]
    assert invoke(tmp_path, "--zero-stage", stage).exit_code == 0


def test_library_versions_override_pins(tmp_path):
    files = next(
        files
        for _, files in read_cases()
        if "transformers==4" in files.get("requirements.txt", "") and "GL706" in files["train.py"]
    )
    write(tmp_path, files)
    assert "GL706" in codes(tmp_path)
    assert codes(tmp_path, "--library-versions", "transformers==5.1") == []
    (tmp_path / "requirements.txt").unlink()
    assert codes(tmp_path) == []
    write(tmp_path, {"gradlint.toml": 'library-versions = { transformers = "4.46" }'})
    assert "GL706" in codes(tmp_path)


def test_cell_magics(tmp_path):
    write(tmp_path, {"a.ipynb": notebook("%%px --block\n" + FROZEN)})
    assert found(tmp_path) == []
    assert found(tmp_path, "--cell-magics", "px") == ["a.ipynb:1:5 GL401"]


EMBEDS = """
import torch, acme
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
acme.score(model(torch.ones(2))).sum().backward()
optimizer.step()
"""
FACTS = 'format = 1\npackages = ["acme"]\n[[fact]]\neffect = "metric"\ncalls = ["acme.score"]\n'


def test_own_facts_hold_for_their_project_only(tmp_path):
    write(tmp_path, {"a/t.py": EMBEDS, "a/acme.toml": FACTS, "a/gradlint.toml": 'facts = ["acme.toml"]'})
    write(tmp_path, {"b/t.py": EMBEDS})
    assert found(tmp_path) == ["a/t.py:4 GL104"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"metric"', '"metrik"', "fact 1: `metrik` is no known effect; did you mean `metric`?"),
        ("calls", "call", "did you mean `calls`?"),
        ('["acme.score"]', '"acme.score"', "`calls` must be a list"),
        ("acme.score", "score", "qualified names, such as `acme.score`"),
        ('"metric"', '"backward"\nroles.los = [0]', "did you mean `loss`?"),
        ("format = 1", "", "names no `format`"),
        ('packages = ["acme"]', "", "it needs `packages`"),
    ],
)
def test_a_mistake_in_own_facts_is_named(old, new, message, tmp_path):
    write(tmp_path, {"t.py": EMBEDS, "acme.toml": FACTS.replace(old, new)})
    done = invoke(tmp_path, "--facts", "acme.toml")
    assert done.exit_code == 2
    assert message in done.stderr


def test_own_facts_can_hold_for_some_releases(tmp_path):
    limited = FACTS.replace('"metric"', '"inference-call"\nversions = "<2"')
    write(tmp_path, {"t.py": EMBEDS, "acme.toml": limited})
    assert codes(tmp_path, "--facts", "acme.toml") == []
    write(tmp_path, {"requirements.txt": "acme==1.5"})
    assert codes(tmp_path, "--facts", "acme.toml") == ["GL203"]


def test_the_built_in_facts_pass_as_a_teams_own():
    from gradlint.core import data, own_facts

    for path in (data.RULES / "libraries").glob("*.toml"):
        assert own_facts.read(path).facts
