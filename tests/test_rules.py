"""The rule files, and their examples through the linter. tests/rules runs the examples."""

import pytest
from support import lint

from gradlint.core import data
from gradlint.core.catalog import rules

EXAMPLES = [
    pytest.param(text, [rule.code] * (kind == "flagged"), id=f"{rule.code}-{kind}-{number}")
    for rule in rules().values()
    if "linter" in rule.found_by
    for kind in ("flagged", "accepted")
    for number, text in enumerate(getattr(rule, kind))
]


@pytest.mark.parametrize(("text", "expected"), EXAMPLES)
def test_example_linted(text, expected, tmp_path):
    (tmp_path / "example.py").write_text(text)
    assert [finding.code for finding in lint(tmp_path)] == expected


def test_every_fault_has_examples_and_help():
    faults = [rule for rule in rules().values() if not rule.code.startswith("GL0")]
    for rule in faults:
        assert (rule.flagged or rule.traced) and rule.accepted and rule.help, rule.code
        assert rule.explanation.strip() and rule.deliberate.strip(), rule.code
        assert "tracer" in rule.found_by or not rule.traced, rule.code
    assert {path.stem for path in data.RULES.glob("GL*")} == {f"{r.code}-{r.name}" for r in rules().values()}


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "rule.toml").write_text("format = 2")
    with pytest.raises(ValueError, match="has format 2"):
        data.read(tmp_path / "rule.toml")
