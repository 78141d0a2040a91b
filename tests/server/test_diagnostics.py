"""An editor is shown what the command line finds, in the right places and at the right time."""

import json
import shutil
import time
from pathlib import Path

import pytest
from lint.samples import FROZEN, NO_ZERO_GRAD, SETUP, UNSETTLED, USE, invoke, report
from lsprotocol import types
from pygls.uris import to_fs_path
from support import CASES, notebook, write

from gradlint.server.checker import PAUSE

pytestmark = pytest.mark.xdist_group("server")
Severity = types.DiagnosticSeverity
SPLIT = {
    "model.py": """
        import torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 2)
            def encode(self, x):
                return self.layer(x).detach()
    """,
    "train.py": """
        import torch
        from model import Net
        net = Net()
        net.encode(torch.ones(2)).sum().backward()
    """,
}


def test_an_unsaved_script(editor, tmp_path):
    uri = editor.open(tmp_path / "new file é.py", FROZEN)
    (found,) = editor.diagnostics(uri)
    assert (found.code, found.severity, found.source) == ("GL401", Severity.Error, "gradlint")
    assert editor.covered(uri, found.range) == "p.grad.norm()"
    assert "\nhelp: " in found.message
    assert 'code = "GL401"' in Path(to_fs_path(found.code_description.href)).read_text()
    place = found.related_information[0].location
    assert editor.covered(place.uri, place.range) == "model.requires_grad_(False)"
    editor.replace(uri, FROZEN, UNSETTLED)
    assert [each.severity for each in editor.diagnostics(uri)] == [Severity.Information]
    assert not list(tmp_path.iterdir())


def test_a_text_that_has_no_name(editor):
    assert editor.codes(editor.open("untitled:Untitled-1", FROZEN)) == ["GL401"]


@pytest.mark.parametrize("case", sorted(path.name for path in CASES.iterdir())[::4])
def test_the_findings_are_those_of_the_command_line(case, editor, tmp_path):
    shutil.copytree(CASES / case / "broken", tmp_path, dirs_exist_ok=True)
    (tmp_path / ".git").mkdir()
    for path in sorted(tmp_path.rglob("*.py")):
        uri, expected = editor.open(path), report(tmp_path, path, "--no-cache")
        found = editor.diagnostics(uri)
        assert [each.code for each in found] == [each["code"] for each in expected]
        for shown, finding in zip(found, expected, strict=True):
            assert shown.message.startswith(finding["message"])
            if finding["filename"] == str(path):
                start = shown.range.start
                assert finding["location"] == {"row": start.line + 1, "column": start.character + 1}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("head", ["", "\ufeff", "# \f \u2028 \x85\n", "# coding: latin-1\n"])
def test_columns_count_as_the_editor_does(head, newline, editor, tmp_path):
    text = f"{head}a = '🙂é'; {SETUP.replace(chr(10), '; ')}b = '🙂🙂字'; {USE}x = 1\n"
    uri = editor.open(tmp_path / "a.py", text.replace("\n", newline))
    for old, new in (("x = 1", "y = 2"), ("字", "🙂"), ("norms", "lengths")):
        editor.replace(uri, old, new)
    (found,) = editor.diagnostics(uri)
    assert editor.covered(uri, found.range) == "p.grad.norm()"
    assert editor.covered(uri, found.related_information[0].location.range) == "model.requires_grad_(False)"


def test_settings_comments_and_the_baseline(editor, tmp_path):
    write(tmp_path, {"a.py": FROZEN, "gradlint.toml": ""})
    uri = editor.open(tmp_path / "a.py")
    assert editor.codes(uri) == ["GL401"]
    invoke(tmp_path, "--write-baseline")
    editor.save(uri)
    assert editor.codes(uri) == []
    editor.replace(uri, "norms", f"{NO_ZERO_GRAD}model.requires_grad_(False)\nnorms")
    assert editor.codes(uri) == ["GL501"]
    editor.replace(uri, "import torch", "import torch  # gradlint: file-ignore[GL501]")
    assert editor.codes(uri) == []
    write(tmp_path, {"gradlint.toml": 'ignore-noqa = true\nbaseline = false\nignore = ["GL4"]'})
    editor.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([]))
    assert editor.codes(uri) == ["GL501"]
    assert ".toml" in json.dumps(editor.registered[0].registrations[0].register_options)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"gradlint.toml": 'selcet = ["GL4"]'}, "there is no setting `selcet`"),
        ({"gradlint-baseline.json": "{"}, "gradlint-baseline.json"),
    ],
)
def test_a_file_that_cannot_be_checked_does_not_look_clean(files, cause, editor, tmp_path):
    write(tmp_path, files)
    uri = editor.open(tmp_path / "a.py", FROZEN)
    (found,) = editor.diagnostics(uri)
    assert found.message.startswith("this file was not checked: ") and cause in found.message
    assert editor.hover(uri, "model =") is None
    (tmp_path / next(iter(files))).unlink()
    editor.save(uri)
    assert editor.codes(uri) == ["GL401"]


def test_facts_that_are_being_rewritten(editor, tmp_path):
    facts = 'format = 1\npackages = ["acme"]\n'
    write(tmp_path, {"gradlint.toml": 'facts = ["acme.toml"]', "acme.toml": facts, "run.sh": "python a.py"})
    uri, shell = editor.open(tmp_path / "a.py", FROZEN), editor.open(tmp_path / "run.sh", language="sh")
    assert editor.codes(uri) == ["GL401"]
    write(tmp_path, {"acme.toml": "format = "})
    editor.replace(shell, "python", "python3")
    editor.comes_to(uri, [None])
    assert "acme.toml" in editor.latest(uri)[0].message
    write(tmp_path, {"acme.toml": facts})
    editor.save(uri)
    editor.comes_to(uri, ["GL401"])
    assert editor.codes(shell) == []


def test_an_excluded_file_and_another_language_are_left_alone(editor, tmp_path):
    write(tmp_path, {"gradlint.toml": ""})
    others = [
        editor.open(tmp_path / "a.md", FROZEN, "markdown"),
        editor.open(tmp_path / "b.ipynb", "{", "json"),
    ]
    assert editor.codes(editor.open(tmp_path / "venv/a.py", FROZEN)) == []
    assert [editor.latest(uri) for uri in others] == [None, None]
    assert editor.hover(others[0], "model") is None


def test_a_cause_in_another_file(editor, tmp_path):
    write(tmp_path, SPLIT)
    train = editor.open(tmp_path / "train.py")
    (found,) = editor.diagnostics(train)
    assert "(the cause is in model.py:7:16)" in found.message
    assert found.related_information[0].location.uri == (tmp_path / "model.py").as_uri()
    assert editor.covered(train, found.range).startswith("net.encode(")

    model = editor.open(tmp_path / "model.py")
    assert editor.codes(model) == ["GL101"]
    editor.replace(model, "import torch", "\n\nimport torch")
    assert editor.covered(model, editor.diagnostics(model)[0].range) == "self.layer(x).detach()"
    editor.replace(model, ".detach()", "")
    assert editor.codes(model) == []
    editor.comes_to(train, [])
    editor.close(model)  # without saving
    editor.comes_to(train, ["GL101"])


def test_a_change_on_disk_shows_without_a_watcher(editor, tmp_path):
    write(tmp_path, SPLIT)
    train = editor.open(tmp_path / "train.py")
    assert editor.codes(train) == ["GL101"]
    write(tmp_path, {"model.py": SPLIT["model.py"].replace("detach", "double")})
    editor.replace(train, "ones", "rand")
    editor.comes_to(train, [])


def test_closing_clears(editor, tmp_path):
    uri = editor.open(tmp_path / "a.py", FROZEN)
    assert editor.codes(uri) == ["GL401"]
    editor.replace(uri, "norms", "lengths")
    editor.close(uri)
    editor.comes_to(uri, [])
    editor.wait(PAUSE * 1.5)
    assert editor.latest(uri) == []


def test_typing_is_quiet(editor, tmp_path):
    write(tmp_path, {"gradlint.toml": 'extend-select = ["GL006"]'})
    uri = editor.open(tmp_path / "a.py", FROZEN + USE.replace("\n", "  # noqa: GL401\n") + "# end")
    assert editor.codes(uri) == ["GL401"]
    editor.replace(uri, "# end", "\n# end")
    for letter in "print(sum(norms), 'of', [len(norms)])":
        editor.replace(uri, "\n# end", f"{letter}\n# end")
    assert editor.codes(uri) == ["GL401"]
    assert sum(each.uri == uri for each in editor.sent) <= 4

    start = time.monotonic()
    editor.replace(uri, "# end", "for x in (")
    assert editor.actions(uri, "p.grad") == {}  # they would be for the last text that was whole
    editor.comes_to(uri, ["GL002"])
    assert time.monotonic() - start >= PAUSE
    editor.replace(uri, "for x in (", "")
    assert editor.codes(uri) == ["GL401"]


def test_a_result_for_an_older_text_is_dropped(editor, tmp_path):
    uri = editor.open(tmp_path / "a.py", "x = 1\n")
    other = editor.open(tmp_path / "a.md", "text", "markdown")
    assert editor.codes(uri) == []
    (linter,) = editor.process.children()
    linter.suspend()
    editor.replace(uri, "x = 1\n", FROZEN)
    editor.wait(PAUSE / 2)
    editor.replace(uri, FROZEN, "x = 2\n")
    assert editor.hover(other, "text") is None  # so the server has seen both edits
    linter.resume()
    assert editor.codes(uri) == []
    assert [each.version for each in editor.sent if each.uri == uri] == [1, 3]


def test_a_launch_file_that_is_being_edited(editor, tmp_path):
    script = """
        from transformers import AutoModel, HfArgumentParser, TrainingArguments
        (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
        print(AutoModel.from_pretrained("m").get_input_embeddings().weight.sum())
    """
    write(
        tmp_path,
        {"a.py": script, "run.sh": "python a.py", "conf/ds.json": '{"zero_optimization": {"stage": 3}}'},
    )
    uri, shell = editor.open(tmp_path / "a.py"), editor.open(tmp_path / "run.sh", language="shellscript")
    assert editor.codes(uri) == []
    editor.replace(shell, "python a.py", "deepspeed a.py --deepspeed conf/ds.json")
    assert editor.codes(shell) == ["GL801"]
    editor.comes_to(uri, ["GL801"])


def test_a_notebook(editor, tmp_path):
    path = tmp_path / "book.ipynb"
    path.write_text(notebook("x = 1"))
    _, setup, use = editor.open_notebook(path, "md: p.grad(", "!pip list\n" + SETUP, "%%time\n'🙂'; " + USE)
    (found,) = editor.diagnostics(use)
    assert editor.covered(use, found.range) == "p.grad.norm()"
    place = found.related_information[0].location
    assert (place.uri, editor.covered(setup, place.range)) == (setup, "model.requires_grad_(False)")

    editor.replace(setup, "False", "True")
    assert editor.codes(setup) == []
    assert [each.severity for each in editor.latest(use)] != [Severity.Error]
    editor.splice_cells(path, 2, added=["model.requires_grad_(False)", "half("])
    editor.until(lambda: [each.severity for each in editor.latest(use)] == [Severity.Error])
    assert "frozen at line 1 of cell 3" in editor.hover(use, "model")
    (again,) = editor.splice_cells(path, 4, removed=[use], added=[USE])
    assert editor.codes(again) == ["GL401"] and editor.latest(use) == []
    editor.close_notebook(path.as_uri())
    editor.comes_to(again, [])


@pytest.mark.parametrize("folder", ["", ".virtual_documents"])
def test_a_notebook_as_jupyterlab_sends_it(folder, editor, tmp_path):
    write(tmp_path, {"model.py": SPLIT["model.py"].replace(".detach()", ""), ".git/HEAD": ""})
    cells = [
        'get_ipython().getoutput("pip install "torch"")\nget_ipython().run_line_magic("pwd", "")',
        'text = """\n\n\nnot code ("""\nif text:\n    pass\n\n\nelse:\n    pass',
        "half = (",
        'get_ipython().run_cell_magic("gradcheck", "", """from model import Net\nnet = Net()\nb = "q"""")',
        '# START_CELL_MAGIC("time", "")\nx = 1\n\n\nloss = net.encode(x).detach().sum()\n# END_CELL_MAGIC',
        "loss.backward()",
    ]
    uri = editor.open(tmp_path / folder / "book.ipynb", "\n\n\n".join(cells) + "\n")
    broken, cut = editor.diagnostics(uri)
    assert (broken.code, editor.covered(uri, broken.range)) == ("GL003", "half = (")
    assert (cut.code, editor.covered(uri, cut.range)) == ("GL101", "loss.backward()")
    assert "(the cause is `net.encode(x).detach()`)" in cut.message
    place = cut.related_information[0].location
    assert editor.covered(place.uri, place.range) == "net.encode(x).detach()"
    assert "- cut at `loss = net.encode(x).detach().sum()`" in editor.hover(uri, "loss.backward")
