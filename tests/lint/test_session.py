"""After any edits, a project that stays in memory gives what a run from nothing does."""

import os
import random

import pytest
from lint.programs import read_cases
from lint.samples import FROZEN
from lint.test_cache import EDITS, PROJECT
from support import lint_here, notebook, write

from gradlint.core.finding import in_order
from gradlint.lint.session import Session
from gradlint.lint.stack import on_a_deep_stack
from gradlint.sources.configuration import Configuration
from gradlint.sources.discovery import is_code

SEED = int(os.environ.get("GRADLINT_SEED", "0"))
OF_SEVERAL_FILES = {name: files for name, files in read_cases() if sum(n.endswith(".py") for n in files) > 1}
QUICK = random.Random(SEED).sample(sorted(OF_SEVERAL_FILES), 8)


class Open:
    """A session whose edits are also written to a twin of its project, for runs from nothing."""

    def __init__(self, folder, files):
        self.root, self.twin, self.overlay, self.judged = folder / "open", folder / "twin", {}, []
        for each in (self.root, self.twin):
            write(each, {**files, ".git/HEAD": ""})
        self.session = Session(Configuration().settings(self.root), self.overlay, {}, self.judged.append)

    def edit(self, name, text):
        (self.twin / name).write_text(text, encoding="utf-8")
        self.overlay[self.root / name] = text.encode()
        self.session.changed(self.root / name)

    def check(self, name, seconds=1e9):
        return on_a_deep_stack(lambda: self.session.check(self.root / name, seconds))

    def agreed(self, name):
        found, is_final = self.check(name)
        expected = repr(lint_here(self.twin / name)).replace(str(self.twin), str(self.root))
        assert is_final and repr(in_order(found)) == expected
        return [each.code for each in found]


@pytest.mark.parametrize(
    "case", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in OF_SEVERAL_FILES]
)
def test_random_edits(case, tmp_path):
    files, chance = OF_SEVERAL_FILES[case], random.Random(f"{SEED} {case}")
    project = Open(tmp_path, files)
    scripts = [name for name in files if is_code(tmp_path / name)]
    for _ in range(6):
        name = chance.choice(list(files))
        rows = files[name].split("\n")
        row = chance.randrange(len(rows))
        indent = rows[row].removesuffix(rows[row].lstrip())
        rows[row] = chance.choice(
            [f"{indent}pass", f"\n{rows[row]}", rows[row].replace("e", "x", 1), rows[row]]
        )
        project.edit(name, "\n".join(rows))
        project.check(chance.choice(scripts), seconds=0)
        for each in chance.sample(scripts, 2):
            project.agreed(each)


@pytest.mark.parametrize(
    "edit", [each for each in EDITS if each not in ("the settings", "own facts", "a comment")]
)
def test_a_change_on_disk(edit, tmp_path):
    project = Open(tmp_path, PROJECT)
    assert project.agreed("train.py")
    before = project.check("train.py")
    project.session.refresh()
    for folder in (project.root, project.twin):
        write(folder, EDITS[edit])
    project.session.refresh()
    project.agreed("train.py")
    assert project.check("train.py") != before


def test_what_a_function_does_reaches_the_callers_of_its_callers(tmp_path):
    files = {
        "lib/__init__.py": "from .middle import prepare\n",
        "lib/middle.py": "from .low import fix\ndef prepare(model):\n    fix(model)\n",
        "lib/low.py": "def fix(model):\n    print(1)\n",
        "train.py": "import lib\n" + FROZEN.replace("model.requires_grad_(False)", "lib.prepare(model)"),
        "other.py": FROZEN,
    }
    project = Open(tmp_path, files)
    assert project.agreed("other.py") and "frozen" not in repr(project.check("train.py"))[:200]
    project.edit("lib/low.py", "def fix(model):\n    model.requires_grad_(False)\n")
    assert project.check("lib/low.py", seconds=0) == (None, False)  # `middle` has never been judged
    assert project.agreed("lib/low.py") == project.agreed("train.py") == ["GL401"]

    project.edit("lib/low.py", "\ndef fix(model):\n    model.requires_grad_(False)\n")
    project.judged.clear()
    early = project.check("lib/low.py", seconds=0)
    assert not early.is_final and early.findings == project.check("lib/low.py").findings
    project.session.refresh()
    project.agreed("other.py")
    assert project.root / "other.py" not in project.judged


def test_a_new_module_a_pin_and_a_written_file(tmp_path):
    freeze = "def fix(model):\n    model.requires_grad_(False)\n"
    script = "import tools\n" + FROZEN.replace("model.requires_grad_(False)", "tools.fix(model)")
    project = Open(tmp_path, {"train.py": script, "book.ipynb": notebook(script)})
    before = project.check("book.ipynb")
    for cells in (
        [f"%%writefile tools.py\n{freeze}", script],
        ["md:", f"%%writefile tools.py\n\n{freeze}", script],
    ):
        project.edit("book.ipynb", notebook(*cells))
        assert project.agreed("book.ipynb") == ["GL401"] and project.check("book.ipynb") != before
    project.edit("book.ipynb", notebook(script))
    assert project.check("book.ipynb") == before
    project.edit("tools.py", freeze)
    assert project.agreed("book.ipynb") == ["GL401"] and project.check("book.ipynb") != before

    pinned = next(
        files["train.py"]
        for _, files in read_cases()
        if "transformers==4" in files.get("requirements.txt", "") and "GL706" in files["train.py"]
    )
    project.edit("train.py", pinned)
    for release, codes in (("5.0", []), ("4.46", ["GL706"]), ("5.0", [])):
        (project.root / "setup.py").touch()
        project.session.refresh()
        project.edit("setup.py", f"setup(install_requires=['transformers=={release}'])")
        assert project.agreed("train.py") == codes
