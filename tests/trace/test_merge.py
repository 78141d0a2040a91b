"""`gradlint merge` joins the reports of ranks that could not hear from each other."""

import json
import time
from dataclasses import replace

import pytest
from lint.samples import invoke

from gradlint.confirm.ranks import ranks_named
from gradlint.core.catalog import rule
from gradlint.core.finding import Edit, Fix, Related, Span, Verdict
from gradlint.report import json_format, json_reader


def at(row):
    return Span("/nowhere/train.py", None, row, 1, row, 9)


def seen(rank, row=3, code="GL101"):
    finding = rule(code).finding("whole", at(row))
    return replace(finding, verdict=Verdict.CONFIRMED, evidence=f"on rank {rank}, it was cut", ranks=(rank,))


def merge(folder, reports):
    for rank, findings in reports.items():
        (folder / f"r{f'.rank{rank}' * bool(rank)}.json").write_text(json_format.render(findings))
    done = invoke(folder, "merge", "--output-format", "json", *sorted(folder.glob("r*.json")))
    return done.exit_code, json.loads(done.stdout)


@pytest.mark.parametrize(
    ("ranks", "name"),
    [([4], "rank 4"), ([1, 0], "ranks 0 and 1"), ([0, 1, 2, 5, 7, 8, 9], "ranks 0-2, 5 and 7-9")],
)
def test_ranks_are_named_briefly(ranks, name):
    assert ranks_named(ranks) == name


def test_a_report_is_read_as_it_was_written():
    finding = replace(seen(1), related=(Related(at(9), "é <b>"),), fix=Fix("mend", True, (Edit(at(3), "x"),)))
    text = json_format.render([finding])
    assert json_format.render(json_reader.read(text.encode("utf-8-sig"))) == text


def test_a_thousand_reports_take_seconds(tmp_path):
    reports = {rank: [seen(rank), *[seen(rank, 7)] * (rank % 512 == 5)] for rank in range(1024)}
    began = time.process_time()
    status, report = merge(tmp_path, reports)
    assert time.process_time() - began < 5
    assert [each["evidence"] for each in report] == [
        "on ranks 0-1023, it was cut",
        "on ranks 5 and 517, it was cut",
    ]
    assert (status, report[1]["ranks"]) == (1, [5, 517])


@pytest.mark.parametrize("verdict", [Verdict.REFUTED, Verdict.NOT_RUN])
def test_another_machine_confirms_what_the_linter_suspected(verdict, tmp_path):
    suspected = rule("GL202").finding("whole", at(2), related=[Related(at(3), "used here")])
    status, [found] = merge(tmp_path, {0: [replace(suspected, verdict=verdict, evidence="no")], 1: [seen(1)]})
    assert (status, found["code"], found["verdict"]) == (1, "GL202", "confirmed")
    assert found["evidence"] == "on rank 1, it was cut"


def test_missing_and_unfinished_ranks_are_named(tmp_path):
    note = replace(rule("GL005").finding("gap", at(1), gap="it had not ended"), verdict=Verdict.INCONCLUSIVE)
    status, report = merge(tmp_path, {0: [], 3: [note], 4: [note]})
    assert (status, report[0]["evidence"]) == (0, "on ranks 3 and 4")
    assert report[1]["message"].endswith("no report of ranks 1 and 2 was given")


@pytest.mark.parametrize("text", ["", "[{", "{}", "[1]", "[{}]", '[{"code": "GL999"}]', "GL101 error"])
def test_what_is_no_report_is_refused(text, tmp_path):
    (tmp_path / "r.json").write_text(text)
    done = invoke(tmp_path, "merge", "r.json")
    assert done.exit_code == 2 and "r.json is not a JSON report" in done.stderr
