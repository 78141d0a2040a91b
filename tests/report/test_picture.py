"""The picture in the terminal and in HTML."""

import random
import re
from html import unescape

import pytest
from click import unstyle
from report.pictures import HOSTILE, blocks, line, parameter, troubled
from support import CASES, gradlint

from gradlint.api import Report
from gradlint.cli.output import Output
from gradlint.core.observation import LossTerm, Status, Trace
from gradlint.report import html, terminal

SUMMARY = "Traced 3 backward passes and 3 optimizer steps. Found 1 error."


def scattered(parameters):
    choose = random.Random(0).choice
    return [parameter(each.name, choose(list(Status))) for each in parameters]


FLAT = [parameter(f"module_{number}_x.weight") for number in range(1000)]
DEEP = [parameter(".".join(f"part_{bit}_x" for bit in f"{number:010b}")) for number in range(1000)]
LARGE = {
    "repeated": blocks(125, unreached="blocks.7.attn.out"),
    "flat": FLAT,
    "deep": DEEP,
    "scattered": scattered(blocks(125)),
    "scattered flat": scattered(FLAT),
    "scattered deep": scattered(DEEP),
}


def text_of(page):
    return unescape(re.sub("<[^>]*>", "", page))


def test_the_terminal_unfolds_as_far_as_the_trouble():
    findings, trace = troubled()
    trace.parameters = [parameter("embed.weight", Status.FROZEN), *blocks(6, unreached="blocks.4.attn.out")]
    assert unstyle(terminal.full(findings, trace)).split("\n\n")[-1].splitlines() == [
        "parameters: ✗ 2 unreached  ✓ 46 learning  ■ 1 frozen",
        "gradient by layer: ·▂▃▄▆▇█  (log scale, 1e-6 to 1e-1)",
        "├ embed.weight     ■ frozen",
        "├ blocks.0-3,5 x5  ✓ learning                   7.9e-02  ▂▃▄▆█",
        "└ blocks.4         ✗ 2 unreached  ✓ 6 learning  1.2e-02  ▇",
        "  ├ attn           ✗ 2 unreached  ✓ 2 learning  2.7e-03  ▆",
        "  │ ├ qkv          ✓ learning                   2.7e-03  ▆",
        "  │ └ out          ✗ unreached",
        "  └ mlp            ✓ learning                   1.2e-02  ▇",
        "loss: back-propagated at In[2]:7:1",
        "  ✓ reaches 99 tensors  In[2]:4:1  task = F.cross_entropy(logits, y)",
        "  ✗ cut                 In[2]:5:1  penalty = aux.pow(2).mean()",
        "    cut at              In[2]:3:1  aux = model.aux(h).detach()  # gate",
        SUMMARY,
    ]


def test_a_healthy_model_takes_few_lines():
    terms = [LossTerm(line(1, "loss = f(x)"), line(2, "loss.backward()"), 1000)] * 2
    lines = unstyle(terminal.full([], Trace(parameters=FLAT, terms=terms))).splitlines()
    assert (lines[0], lines[2], len(lines)) == ("parameters: ✓ 1,000 learning", "loss: ✓ 1 term, none cut", 4)
    partly_frozen = terminal.full([], Trace(parameters=[parameter("embed", Status.FROZEN), *FLAT]))
    assert re.search("embed +■ frozen", unstyle(partly_frozen))
    assert len(partly_frozen.splitlines()) == 5


def test_concise_and_a_report_from_python_have_no_picture():
    findings, trace = troubled()
    assert terminal.concise(findings, trace).splitlines()[1:] == [SUMMARY]
    assert str(Report(findings, trace.parameters, trace)).endswith(f"the term has no graph\n\n{SUMMARY}")


def test_only_parts_that_hide_trouble_start_open():
    opened = re.findall("<details open><summary[^>]*>([^< ]*)", html.render(*troubled()))
    assert opened == ["blocks.7", "attn", "gate", "head"]


@pytest.mark.parametrize("draw", [terminal.state, html.state])
def test_the_state_goes_down_to_each_parameter(draw):
    shown = text_of(unstyle(draw(blocks(12))))
    assert "blocks.0-11 x12" in shown
    assert shown.count("weight") == shown.count("bias") == 4
    assert "no parameters" in draw([])


@pytest.mark.parametrize("name", LARGE)
def test_a_thousand_tensors_stay_small(name):
    trace = Trace(parameters=LARGE[name])
    page = html.render([], trace)
    assert len(page.encode()) < 80_000
    assert len(html.state(trace.parameters).encode()) < 280_000
    assert len(terminal.full([], trace).splitlines()) <= 35
    assert len(terminal.state(trace.parameters).splitlines()) <= 210
    assert ("Left out" in page) == ("Left out" in terminal.state(trace.parameters)) == (name != "repeated")


@pytest.mark.parametrize("draw", [terminal.full, html.render])
def test_many_terms_are_capped_and_the_cut_is_kept(draw):
    backward, other = line(200, "loss.backward()"), line(201, "other.backward()")
    terms = [LossTerm(line(row, f"loss += f{row}(x)"), backward, 2) for row in range(1, 100)]
    terms += [LossTerm(line(101, "dead"), other, 0, line(100, "x.item()")), LossTerm(other, other, 0)]
    shown = text_of(unstyle(draw([], Trace(terms=terms))))
    assert re.findall(r"back-propagated at In\[2\]:(\d+)", shown) == ["200", "201"]
    assert all(each in shown for each in ("✗ cut", "x.item()", "✗ reaches nothing", "terms, 0 of them dead"))
    assert "f99" not in shown


def test_a_cut_links_to_its_card_or_else_its_quoted_line():
    findings, trace = troubled()
    pages = [html.render(findings, trace), html.render(findings, trace), html.render([], trace)]
    targets = [re.search('href="#(.*?)"', page)[1] for page in pages]
    starts = [
        text_of(re.split(f'id="{t}"[^>]*>', page)[1])[:5] for t, page in zip(targets, pages, strict=True)
    ]
    assert starts == ["GL101", "GL101", "cut a"]
    assert len(set(targets)) == 3


def test_drawing_leaves_the_random_state_alone():
    before = random.getstate()
    html.render(*troubled())
    assert random.getstate() == before


def test_users_text_stays_text():
    page = html.render(*troubled(HOSTILE))
    assert "<img" not in page and 'onerror="' not in page
    assert text_of(page).count(HOSTILE) == 3  # in the card, the tree and the terms
    controls = "\x1b]0;\x07\r\x9b\u202e\ud800"
    for draw in (terminal.full, html.render):
        assert not set(controls[0] + controls[4:]) & set(unstyle(draw(*troubled(controls))))


def test_a_console_without_the_glyphs_still_gets_the_report(tmp_path, monkeypatch):
    with (tmp_path / "out").open("w", encoding="cp1252") as console:
        monkeypatch.setattr("sys.stdout", console)
        Output("full", None).write(*troubled())
    assert "? 2 unreached" in (tmp_path / "out").read_text("cp1252")


@pytest.mark.parametrize("command", [["check", "."], ["run", "train.py"]])
def test_both_commands_write_a_whole_page(command, tmp_path):
    options = ["--output-format", "html", "-o", tmp_path / "report.html"]
    done = gradlint(command[0], *options, command[1], cwd=CASES / "generate-opaque-model/broken")
    page = (tmp_path / "report.html").read_text("ascii")
    assert done.returncode == 1
    assert page.startswith("<!DOCTYPE html>") and "GL201" in page
    assert ("Traced" in page) == (command[0] == "run")
