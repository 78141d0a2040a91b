"""What is offered for each case, and what holds for any fix."""

import ast
import re
from collections import Counter

import pytest
from fixes.fixing import cases, each_case, fix
from lint.programs import marks, read_cases
from support import ROOT, lint, lint_here, write

from gradlint.core.catalog import rule, rules
from gradlint.fixes import propose
from gradlint.fixes.code import NoSureFix
from gradlint.report.terminal import rule_page

PROGRAMS = {
    **{name: files for name, files in read_cases() if any(m[:5] in propose.FIXERS for *_, m in marks(files))},
    **{
        f"{code}-{number}": {"train.py": text}
        for code in propose.FIXERS
        for number, text in enumerate(rule(code).flagged)
    },
}


@pytest.fixture(autouse=True)
def only_doubts(monkeypatch):
    """A fixer that fails in any other way has a bug, which a run would hide."""
    failures = []

    def watched(fixer):
        def call(*given):
            try:
                return fixer(*given)
            except Exception as error:
                failures.extend([] if isinstance(error, NoSureFix) else [error])
                raise

        return call

    monkeypatch.setattr(propose, "FIXERS", {code: watched(each) for code, each in propose.FIXERS.items()})
    yield
    assert not failures


@each_case(lambda case: case.safety != "none")
def test_the_edit(case, tmp_path):
    write(tmp_path, {"train.py": case.broken})
    first, *_, last = fix(tmp_path)
    assert {(f.code, f.fix.is_safe) for f in first if f.fix} == {(case.code, case.safety == "safe")}
    assert (tmp_path / "train.py").read_text() == case.fixed
    assert not last


@each_case(lambda case: case.safety == "none")
def test_a_near_miss_has_no_fix(case, tmp_path):
    write(tmp_path, {"train.py": case.broken})
    assert {finding.fix for finding in lint(tmp_path) if finding.code == case.code} == {None}


@pytest.mark.parametrize("name", PROGRAMS)
def test_fixes_converge_and_add_no_fault(name, tmp_path):
    write(tmp_path, PROGRAMS[name])
    rounds = fix(tmp_path)
    first, last = rounds[0], rounds[-1]
    assert not any(finding.fix for finding in last)
    unfixable = Counter((f.code, f.span.line.strip()) for f in first if not f.fix)
    assert Counter((f.code, f.span.line.strip()) for f in last) <= unfixable
    for path in tmp_path.rglob("*.py"):
        before, after = PROGRAMS[name][path.relative_to(tmp_path).as_posix()], path.read_text()
        assert re.findall("#.*", after) == re.findall("#.*", before)
        assert after == before.lstrip("\n") or ast.parse(after)


def test_a_failed_proposal_costs_only_its_fix(tmp_path, monkeypatch):
    write(tmp_path, {"a.py": rule("GL109").flagged[0], "b.py": rule("GL401").flagged[0]})
    monkeypatch.setitem(propose.FIXERS, "GL109", lambda *_: 1 / 0)
    assert [(f.code, bool(f.fix)) for f in lint_here(tmp_path)] == [("GL109", False), ("GL401", True)]


def test_each_rule_with_a_fixer_has_its_words():
    assert {code for code, each in rules().items() if each.fixes} == set(propose.FIXERS)


def test_the_table_in_the_manual_is_true(tmp_path):
    run = [case for case in cases() if case.symptom]
    write(tmp_path, {f"case{number}.py": case.broken for number, case in enumerate(run)})
    fixes = {(f.code, f.fix.message, "safe" if f.fix.is_safe else "unsafe") for f in lint(tmp_path) if f.fix}
    listed = re.findall(r"(?m)^\| (GL\d+) \| (.*?) \| (\w+) \|", (ROOT / "docs/fixes.md").read_text())
    assert set(listed) == fixes
    assert {each[:2] for each in fixes} == {
        (r.code, words) for r in rules().values() for words in r.fixes.values()
    }


def test_a_rule_page_names_its_fixes():
    assert "pass `modifier_rank=0`" in rule_page(rule("GL802")).partition("`--fix`")[2]
    assert "`--fix`" not in rule_page(rule("GL803"))
