"""Fixes, statistics and snippets; and users' text in every format."""

import json
import re
import subprocess
import sys

import pytest
from click import unstyle
from report.findings import commands, finding, fix, span
from support import ROOT

from gradlint.cli.output import FORMATS
from gradlint.core.finding import Related, Span, Verdict
from gradlint.report import json_format, terminal, words

PLAIN, SAFE, UNSAFE = finding(), finding(fix=fix()), finding(fix=fix(is_safe=False))
REFUTED = finding(fix=fix(), verdict=Verdict.REFUTED)
MIXED = [finding(code="GL101"), SAFE, UNSAFE, SAFE, REFUTED, finding(code="GL401", fix=fix())]
ODD_TEXTS = [
    "a\x1b[2J\x07\x00\x7f\x9b",
    "a\n::error::b\r::stop-commands::c",
    "::error::a",
    " ::error::a",
    "a\udcff",
    "100%0A%s,b=c::d",
    "a\u202e\u2028\x85\x0c",
    "<script>{0}[a](1)",
]


def snippet(where):
    """The source row and the caret row, without their margin."""
    return [line[4:] for line in unstyle(terminal.full([finding(where)])).splitlines()[3:5]]


def test_a_safe_fix_is_marked_at_the_end_of_the_line():
    assert unstyle(terminal.concise([SAFE, UNSAFE, REFUTED])).splitlines()[:3] == [
        "train.py:3:13: GL201 error: cut here [*]",
        "train.py:3:13: GL201 error: cut here",
        "train.py:3:13: GL201 error, refuted: cut here",
    ]


def test_the_full_report_says_what_a_fix_does():
    safe, unsafe, refuted, _ = unstyle(terminal.full([SAFE, UNSAFE, REFUTED])).split("\n\n")
    assert safe.startswith("GL201 error: cut here [*]\n") and safe.endswith("\nfix: call the model")
    assert unsafe.endswith("\nunsafe fix: call the model")
    assert "fix" not in refuted


@pytest.mark.parametrize(
    ("findings", "unsafe", "hint"),
    [
        ([PLAIN, REFUTED], True, ""),
        ([PLAIN, SAFE], False, "[*] 1 fixable with `--fix`."),
        ([SAFE], True, "[*] 1 fixable with `--fix`."),
        ([SAFE, SAFE, UNSAFE], False, "[*] 2 fixable with `--fix` (1 more with `--unsafe-fixes`)."),
        ([SAFE, SAFE, UNSAFE], True, "3 fixable with `--fix --unsafe-fixes` (2 safely, marked [*])."),
        ([UNSAFE], False, "1 fixable with `--fix --unsafe-fixes`."),
    ],
)
def test_the_hint(findings, unsafe, hint):
    assert words.fix_hint(findings, unsafe) == hint


def test_an_edit_in_json_names_its_own_file_and_cell():
    elsewhere = finding(fix=fix(span("a.ipynb", cell=2), is_safe=False))
    plain, safe, unsafe = (each["fix"] for each in json.loads(json_format.render([PLAIN, SAFE, elsewhere])))
    assert (plain, safe["applicability"]) == (None, "safe")
    place = {"location": {"row": 3, "column": 13}, "end_location": {"row": 3, "column": 21}}
    assert unsafe == {
        "applicability": "unsafe",
        "message": "call the model",
        "edits": [{"content": "forward", "filename": "a.ipynb", "cell": 2, **place}],
    }


def test_statistics():
    assert unstyle(terminal.statistics(MIXED)).splitlines()[:-1] == [
        "3\tGL201\t[-] generate-in-loss",
        "1\tGL101\t[ ] detached-loss",
        "1\tGL401\t[*] grad-of-frozen",
    ]
    assert unstyle(terminal.statistics([PLAIN] * 10 + MIXED[:1])).splitlines() == [
        "10\tGL201\tgenerate-in-loss",
        " 1\tGL101\tdetached-loss",
        "Found 11 errors.",
    ]
    assert (terminal.statistics([]), json_format.statistics([])) == ("All checks passed!", "[]")
    assert json.loads(json_format.statistics(MIXED))[::2] == [
        {"code": "GL201", "name": "generate-in-loss", "count": 3, "fixable": False, "fixable_count": 2},
        {"code": "GL401", "name": "grad-of-frozen", "count": 1, "fixable": True, "fixable_count": 1},
    ]


@pytest.mark.parametrize(
    ("line", "part", "indent", "carets"),
    [
        ("\t\tx = f(\ty)", "f(\ty)", 12, 8),
        ("损失 = 模型.f(x)", "模型.f", 7, 6),
        ("s = '😀'; f(x)", "f(x)", 10, 4),
        ("e\u0301 = f(x)", "f(x)", 4, 4),
        ("\u1112\u1161\u11ab = f(x)", "f(x)", 5, 4),
        ("s = '\x1b'; f(x)", "f(x)", 9, 4),
    ],
)
def test_carets_stand_under_the_span(line, part, indent, carets):
    source, marker = snippet(span(line=line, part=part))
    assert source == line.replace("\t", "    ").replace("\x1b", "\ufffd")
    assert marker == " " * indent + "^" * carets


def test_a_huge_line_is_clipped_round_the_span():
    line = "1, " * 100_000 + "f(x)" + ", 2" * 100_000
    source, marker = snippet(span(line=line, part="f(x)"))
    assert (source[0], source[-1], len(source)) == ("…", "…", 66)
    assert marker == " " * source.index("f(x)") + "^^^^"
    source, marker = snippet(Span.of_line("train.py", None, 3, line))
    assert source.startswith("1, ") and source.endswith(", 2") and len(source) == len(marker) == 60


@pytest.mark.parametrize("odd", ODD_TEXTS, ids=ascii)
@pytest.mark.parametrize("cell", [None, 2])
@pytest.mark.parametrize("name", FORMATS)
def test_paths_and_source_stay_text(name, cell, odd):
    def report(text):
        where = span(text, f"{text} f(x) {text}", "f(x)", cell=cell)
        said = dict.fromkeys(["message", "label", "help", "evidence"], text)
        return FORMATS[name]([finding(where, related=(Related(where, text),), fix=fix(where), **said)], None)

    text = report(odd)
    uncoloured = re.sub(r"\x1b\[[0-9]+m", "", text)
    assert all(line.isprintable() for line in uncoloured.split("\n"))
    assert text.count("\n") == report("a").count("\n")
    if name == "github":
        [(_, properties, _)] = commands(text)
        assert properties.keys() <= {"title", "file", "line", "endLine", "col", "endColumn"}
    else:
        assert not re.search(r"^\s*::", uncoloured, re.MULTILINE)
    if name == "json":
        assert json.loads(text)[0]["filename"] == odd
    if name == "sarif":
        assert json.dumps(json.loads(text), ensure_ascii=False).isprintable()
    if name == "html":
        assert "<script>" not in text


def test_the_formats_are_light_to_import():
    program = (
        "import sys; from gradlint.report import github, json_format, sarif, terminal; print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert not {"libcst", "nbformat", "IPython", "torch", "jsonschema"} & set(done.stdout.split())


def test_the_manual_shows_real_output():
    manual = (ROOT / "docs/output.md").read_text(encoding="utf-8")
    assert words.fix_hint(MIXED, unsafe=False) in manual
    assert unstyle(terminal.statistics(MIXED)).rpartition("\n")[0] in manual
