"""Workflow commands and SARIF."""

import json
from dataclasses import replace

import pytest
from report.findings import commands, finding, fix, sarif_run, schema_errors, span
from support import gradlint, notebook

from gradlint.core.catalog import rules
from gradlint.core.finding import Related, Severity, Span, Verdict
from gradlint.report import github, sarif

BACKWARD = Related(span("lib/loop.py", "loss.backward()", "loss", row=9), "back-propagated here")
TRACED = finding(related=(BACKWARD,), help="call the model", verdict=Verdict.CONFIRMED, evidence="no graph")
REFUTED = replace(TRACED, verdict=Verdict.REFUTED, evidence="it trains", fix=fix())


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    monkeypatch.chdir(tmp_path)


def artifact(filename):
    return sarif_run(finding(span(filename)))["results"][0]["locations"][0]["physicalLocation"][
        "artifactLocation"
    ]


def test_a_command_carries_the_way_to_the_symptom_and_the_help():
    assert github.render([TRACED]) == (
        "::error title=gradlint GL201 (generate-in-loss),file=train.py,line=3,endLine=3,col=13,endColumn=21::"
        "train.py:3:13: GL201 error, confirmed: cut here%0A"
        "--> lib/loop.py:9:1: back-propagated here%0Aseen: no graph%0Ahelp: call the model"
    )
    assert github.render([]) == ""


def test_only_what_fails_the_run_is_an_error_or_a_warning():
    findings = [*(finding(severity=severity) for severity in Severity), REFUTED]
    parsed = commands(github.render(findings))
    assert [level for level, _, _ in parsed] == ["error", "warning", "notice", "notice", "notice"]
    assert "refuted" in parsed[-1][2] and "help:" not in parsed[-1][2]
    results = sarif_run(*findings)["results"]
    assert [result["level"] for result in results] == ["error", "warning", "note", "note"]


def test_a_refuted_finding_opens_no_alert():
    assert sarif_run(REFUTED) == sarif_run()
    assert sarif_run(REFUTED, finding(code="GL401")) == sarif_run(finding(code="GL401"))


def test_a_command_for_several_lines_has_no_columns():
    [(_, properties, _)] = commands(github.render([finding(Span("train.py", None, 3, 9, 5, 2))]))
    assert (properties["line"], properties["endLine"], "col" in properties) == ("3", "5", False)


def test_properties_and_messages_have_their_own_escapes():
    text = github.render([finding(span("a,b:c%0A\r\n.py"), message="50%, a::b")])
    assert ",file=a%2Cb%3Ac%250A%0D%0A.py," in text
    assert text.endswith("50%25, a::b")


def test_paths_start_at_the_workspace(tmp_path, monkeypatch):
    (tmp_path / "repo/src").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "repo")
    inside, outside = tmp_path / "repo/src/train.py", tmp_path / "repo2/train.py"
    monkeypatch.chdir(inside.parent)
    assert artifact(inside) == {"uri": "train.py", "uriBaseId": "%SRCROOT%"}
    for workspace in (tmp_path / "repo", tmp_path / "link"):
        monkeypatch.setenv("GITHUB_WORKSPACE", str(workspace))
        parsed = commands(github.render([finding(span(inside)), finding(span(outside))]))
        assert [properties["file"] for _, properties, _ in parsed] == ["src/train.py", str(outside)]
        assert artifact(inside) == {"uri": "src/train.py", "uriBaseId": "%SRCROOT%"}
        assert artifact(outside) == {"uri": outside.as_uri()}
        assert sarif_run()["originalUriBaseIds"] == {"%SRCROOT%": {"uri": workspace.as_uri() + "/"}}


def test_uris_are_percent_encoded():
    assert artifact("a:b/é #%?\udcff.py")["uri"] == "a%3Ab/%C3%A9%20%23%25%3F%FF.py"


def test_logs_are_valid_against_the_oasis_schema():
    odd = span("a b\n\udcff.ipynb", cell=2)
    findings = [
        *(finding(code=code) for code in rules()),
        *(TRACED, REFUTED, finding(fix=fix(span(), span("other.py"))), finding(Span("/elsewhere/gone.py"))),
        finding(odd, related=(Related(odd, "here"), Related(odd, "here")), fix=fix(odd)),
    ]
    assert schema_errors(sarif.render(findings)) == schema_errors(sarif.render([])) == []
    assert schema_errors(sarif.render([TRACED]).replace('"startLine": 3', '"startLine": 0'))


def test_every_rule_has_what_code_scanning_requires():
    run = sarif_run(*(finding(code=code) for code in reversed(rules())))
    described = run["tool"]["driver"]["rules"]
    assert [described[result["ruleIndex"]]["id"] for result in run["results"]] == list(reversed(rules()))
    for rule in described:
        assert 0 < len(rule["shortDescription"]["text"]) <= 1024
        assert 0 < len(rule["fullDescription"]["text"]) <= 1024
        assert rule["help"]["text"].startswith(rule["fullDescription"]["text"])


def test_a_result_links_to_its_related_locations():
    [result] = sarif_run(TRACED)["results"]
    assert result["message"]["text"].splitlines() == [
        "cut here (confirmed)",
        "[lib/loop.py:9:1](1): back-propagated here",
        "seen: no graph",
        "help: call the model",
    ]
    [related] = result["relatedLocations"]
    assert (related["id"], related["message"]) == (1, {"text": "back-propagated here"})
    assert related["physicalLocation"]["region"]["startLine"] == 9
    assert result["properties"] == {"severity": "error", "verdict": "confirmed", "evidence": "no graph"}


def test_users_text_makes_no_link_or_placeholder():
    step = Related(span("a[0]\\{1}.py"), "`x[0]`")
    [result] = sarif_run(finding(message="`heads[{0}](1)`", related=(step,)))["results"]
    assert result["message"]["text"].splitlines() == [
        r"`heads\[{{0}}\](1)`",
        r"[a\[0\]\\{{1}}.py:3:13](1): `x[0]`",
    ]


def test_only_scripts_have_fixes():
    in_cell = span("train.ipynb", cell=1)
    script, cell = sarif_run(finding(fix=fix(is_safe=False)), finding(in_cell, fix=fix(in_cell)))["results"]
    region = {"startLine": 3, "startColumn": 13, "endLine": 3, "endColumn": 21}
    [offered] = script["fixes"]
    assert offered["artifactChanges"] == [
        {
            "artifactLocation": {"uri": "train.py", "uriBaseId": "%SRCROOT%"},
            "replacements": [{"deletedRegion": region, "insertedContent": {"text": "forward"}}],
        }
    ]
    assert offered["properties"] == {"applicability": "unsafe"}
    assert "fixes" not in cell


def test_a_notebook_that_is_not_on_disk_is_reported_on_line_one():
    absent = finding(span("piped.ipynb", cell=4))
    [(_, properties, message)] = commands(github.render([absent]))
    assert properties["line"] == "1" and message.startswith("piped.ipynb:cell 4:3:13: ")
    [result] = sarif_run(absent)["results"]
    [location] = result["locations"]
    assert result["message"]["text"] == "cell 4, row 3: cut here"
    assert location["physicalLocation"]["region"] == {"startLine": 1}
    assert location["logicalLocations"][0]["name"] == "cell 4"
    assert location["properties"] == {"cell": 4, "row": 3, "column": 13}


def test_the_command_points_into_scripts_and_notebooks(tmp_path):
    program = rules()["GL201"].flagged[0].replace("out = ", "face = '😀'; out = ")
    saved = json.loads(notebook("md: " + program, program))
    saved["cells"][1]["source"] = program.splitlines(keepends=True)
    files = {"train.ipynb": json.dumps(saved, indent=1, ensure_ascii=False), "train.py": program}
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")

    done = gradlint("--output-format", "sarif", cwd=tmp_path)
    [run] = json.loads(done.stdout)["runs"]
    assert (done.returncode, run["columnKind"]) == (1, "unicodeCodePoints")
    marked, lines = {}, []
    for result in run["results"]:
        place = result["locations"][0]["physicalLocation"]
        name, region = place["artifactLocation"]["uri"], place["region"]
        line = files[name].split("\n")[region["startLine"] - 1]
        marked[name] = line[region["startColumn"] - 1 : region["endColumn"] - 1]
        lines.append(region["startLine"])
    assert marked == dict.fromkeys(files, "model.generate")

    annotations = commands(gradlint("--output-format", "github", cwd=tmp_path).stdout)
    assert [int(properties["line"]) for _, properties, _ in annotations] == lines
