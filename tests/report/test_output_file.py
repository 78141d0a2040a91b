"""The form that a report takes in a file."""

import pytest
from lint.samples import FROZEN, invoke
from support import gradlint, write

HTML, JSON, SARIF, TEXT = "<!DOCTYPE html>", "[\n", '{\n  "$schema"', "GL401 error"


@pytest.mark.parametrize(
    ("name", "start"),
    [
        *(("out.html", HTML), ("OUT.HTM", HTML), ("out.json", JSON), ("out.sarif", SARIF)),
        *(("out.sarif.json", SARIF), ("out.txt", TEXT), ("a.html/out", TEXT)),
    ],
)
def test_the_suffix_chooses_the_format(name, start, tmp_path):
    write(tmp_path, {"a.py": FROZEN})
    assert invoke(tmp_path, "-o", name, "a.py").exit_code == 1
    assert (tmp_path / name).read_text().startswith(start)


def test_a_format_that_is_asked_for_wins(tmp_path):
    write(tmp_path, {"a.py": FROZEN})
    invoke(tmp_path, "--output-format", "full", "-o", "flag.html", "a.py")
    invoke(tmp_path, "-o", "variable.json", "a.py", env={"GRADLINT_OUTPUT_FORMAT": "sarif"})
    assert (tmp_path / "flag.html").read_text().startswith(TEXT)
    assert (tmp_path / "variable.json").read_text().startswith(SARIF)


def test_a_traced_run_takes_the_suffix_too(tmp_path):
    write(tmp_path, {"a.py": "print('ran')"})
    assert gradlint("run", "--no-lint", "-o", "report.html", "a.py", cwd=tmp_path).stdout == "ran\n"
    assert (tmp_path / "report.html").read_text().startswith(HTML)
