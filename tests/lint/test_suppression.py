"""Comments that switch findings off."""

import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lint.samples import FROZEN, SETUP, USE, codes, found, report
from support import CASES, ROOT, notebook, write

from gradlint.lint import suppression
from gradlint.sources.documents import Chunk

WRAPPED = "norms = [{}\n    p.grad.norm(){}\n    for p in model.parameters()\n]{}\n"
UNUSED = ("--extend-select", "GL006")


def commented(line, comment):
    return FROZEN.replace(line, f"{line}  {comment}")


@pytest.mark.parametrize("line", [USE.strip(), "model.requires_grad_(False)"], ids=["cause", "related"])
@pytest.mark.parametrize(
    "comment",
    [
        "# noqa: GL401",
        "#NOQA:gl401",
        "# noqa: E501, GL401 only logged",
        "# noqa: E501 GL4",
        "# type: ignore  # noqa: GL401",
        "# gradlint: ignore[GL401]",
        "# gradlint:ignore[GL201, grad-of-frozen] it is meant",
        "# gradlint: ignore",
        "# gradlint: ignore GL401",
    ],
)
def test_a_comment_switches_a_finding_off(line, comment, tmp_path):
    write(tmp_path, {"a.py": commented(line, comment)})
    assert codes(tmp_path) == []
    assert codes(tmp_path, "--ignore-noqa") == ["GL401"]


@pytest.mark.parametrize(
    "text",
    [
        commented(USE.strip(), "# noqa: E501"),
        commented(USE.strip(), "# noqa: GL402"),
        commented(USE.strip(), "# noqa:"),
        commented(USE.strip(), "# gradlint: ignore GL402"),
        commented(USE.strip(), '; text = "# noqa: GL401"'),
        commented("model.requires_grad_(False)", "# noqa"),
        commented("import torch", "# gradlint: ignore[GL401]"),
        '"""\n# gradlint: file-ignore[GL401]\n"""\n' + FROZEN,
        "# ruff: noqa\n# flake8: noqa\n" + FROZEN,
        "# gradlint: ignore[GL401]\n" + FROZEN,
        SETUP + "# noqa: GL401\n" + USE,
        SETUP + "if model:  # noqa: GL401\n    " + USE,
    ],
)
def test_near_misses_switch_nothing_off(text, tmp_path):
    write(tmp_path, {"a.py": text})
    assert codes(tmp_path) == ["GL401"]


@pytest.mark.parametrize(
    "text",
    [
        commented(USE.strip(), "# noqa"),
        "# gradlint: file-ignore[GL401]\n" + FROZEN,
        FROZEN + "# gradlint: noqa: GL401",
        "# gradlint: noqa\n" + FROZEN,
        SETUP + "# gradlint: ignore[GL401]\n# because\n\n" + WRAPPED.format("", "", ""),
        SETUP + WRAPPED.format("  # noqa: GL401", "", ""),
        SETUP + WRAPPED.format("", "  # noqa: GL401", ""),
        SETUP + WRAPPED.format("", "", "  # noqa: GL401"),
        SETUP + WRAPPED.format("\n    # gradlint: ignore[GL401]", "", ""),
        commented(USE.strip(), "# noqa: GL401").replace("\n", "\r\n"),
    ],
)
def test_places_for_a_comment(text, tmp_path):
    (tmp_path / "a.py").write_bytes(text.encode())
    assert codes(tmp_path, *UNUSED) == []


def test_in_a_notebook(tmp_path):
    write(
        tmp_path,
        {
            "cell.ipynb": notebook(SETUP, "%%time\n!echo don't\n" + USE.strip() + "  # noqa: GL401"),
            "file.ipynb": notebook("# gradlint: file-ignore[GL401]", SETUP, USE),
            "magic.ipynb": notebook(SETUP, f"%time {USE.strip()}  # noqa: GL401"),
            "other.ipynb": notebook("x = 1  # noqa: GL401", SETUP, USE),
            "prose.ipynb": notebook("# gradlint: ignore[GL003]\nthat's prose"),
        },
    )
    assert found(tmp_path) == ["other.ipynb:3:1 GL401"]


def test_in_a_launch_script(tmp_path):
    shutil.copytree(CASES / "zero3-embedding/broken", tmp_path, dirs_exist_ok=True)
    (finding,) = report(tmp_path)
    launch = next(place for place in finding["related"] if place["filename"].endswith("run.sh"))
    lines = (tmp_path / "run.sh").read_text().split("\n")
    lines.insert(launch["location"]["row"] - 1, "# gradlint: ignore[GL801]")
    write(tmp_path, {"run.sh": "\n".join(lines)})
    assert codes(tmp_path, *UNUSED) == []


@pytest.mark.parametrize(
    ("comment", "unused"),
    [
        ("# noqa: GL401, GL201, E501", "`GL201`"),
        ("# gradlint: ignore[GL2, GL401, GL501]", "`GL2` or `GL501`"),
        ("# noqa: GL401, GL111", None),  # only the tracer finds it
        ("# noqa: GL401, GL201, GL006", None),
        ("# noqa", None),
    ],
)
def test_unused_comments_are_reported_on_request(comment, unused, tmp_path):
    write(tmp_path, {"a.py": commented(USE.strip(), comment)})
    assert report(tmp_path) == report(tmp_path, "--select", "GL4,GL006") == []
    messages = [each["message"] for each in report(tmp_path, *UNUSED)]
    assert messages == ([f"no finding is switched off by {unused} here"] if unused else [])


@pytest.mark.parametrize(
    ("comment", "cause"),
    [
        ("# noqa: GL4011", "did you mean `GL401`?"),
        ("# gradlint: ignore[grad-of-frozn]", "did you mean `grad-of-frozen`?"),
        ("# gradlint: ignor[GL401]", "did you mean `ignore`?"),
        ("# gradlint: disable=GL401", "write `ignore[CODE]`"),
        ("# gradlint: ignore[]", "it names no rule"),
    ],
)
def test_a_mistaken_comment_gets_a_note(comment, cause, tmp_path):
    write(tmp_path, {"a.py": commented(USE.strip(), comment)})
    fault, note = report(tmp_path)
    assert (fault["code"], note["code"], note["severity"]) == ("GL401", "GL007", "note")
    assert cause in note["message"]


PIECES = (
    '#|# noqa|# gradlint:| ignore|file-ignore|[|]|(|)|:|,|GL401|GL|\'|"""|f\'{|\n|\n  |\t|\\|x|é|\0|\f|\r'
)


@settings(derandomize=True, max_examples=1500, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES.split("|")), max_size=25).map("".join), st.booleans())
def test_any_text_gives_comments_that_are_really_there(text, is_python):
    for comment in suppression.read(Chunk("a.py", None, text, text if is_python else "")):
        assert comment.span.line == text.split("\n")[comment.span.row - 1]
        assert comment.span.excerpt.startswith("#")


def after_ruffs_fixes(folder, text):
    write(folder, {"a.py": text})
    ruff = [sys.executable, "-m", "ruff"]
    for task in (["check", "--select=RUF", "--fix", "--unsafe-fixes", "--exit-zero"], ["format"]):
        subprocess.run([*ruff, *task, "--isolated", "--no-cache", "a.py"], cwd=folder, check=True)
    return codes(folder)


@pytest.mark.parametrize("page", ["README.md", "docs/settings.md", "rules/GL007-invalid-suppression.toml"])
def test_the_comment_that_a_page_leads_with_outlives_ruff(page, tmp_path):
    comment = re.search(r"`(# (?:noqa|gradlint).*?)`", (ROOT / page).read_text())[1].replace("GL201", "GL401")
    assert after_ruffs_fixes(tmp_path, commented(USE.strip(), comment)) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SETUP + "# gradlint: ignore[GL401]\n" + USE, []),
        ("# gradlint: file-ignore[GL401]\n" + FROZEN, []),
        (commented(USE.strip(), "# gradlint: ignore[GL401] " + "so long that the line is split " * 3), []),
        (commented(USE.strip(), "# gradlint: ignore[GL401]  # noqa: GL401"), []),
        (commented(USE.strip(), "# noqa: GL401"), ["GL401"]),
    ],
)
def test_which_comments_ruff_leaves(text, expected, tmp_path):
    assert after_ruffs_fixes(tmp_path, text) == expected
