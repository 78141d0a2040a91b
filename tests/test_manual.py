"""The manual's examples run, its links lead somewhere, and its tables are complete."""

import doctest
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, write

from gradlint.cli.check import check
from gradlint.core import models
from gradlint.core.catalog import rules

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [name for name, text in TEXTS.items() if "```console" in text])
def test_console_blocks_print_what_they_show(page, tmp_path):
    env = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    for language, text in BLOCK.findall(TEXTS[page]):
        if named := re.match(r"# (\S+\.\w+)\n", text):
            write(tmp_path, {named[1]: text})
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text * (language == "console"), re.M):
            done = subprocess.run(f"{command} 2>&1", shell=True, cwd=tmp_path, env=env, capture_output=True)
            printed = done.stdout.decode()
            assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


@pytest.mark.parametrize("page", ["README.md", "ci.md"])
def test_the_hook_configuration_is_valid(page, tmp_path):
    from pre_commit.clientlib import load_config

    (text,) = (text for _, text in BLOCK.findall(TEXTS[page]) if text.startswith("# .pre-commit"))
    write(tmp_path, {"config.yaml": text})
    assert load_config(tmp_path / "config.yaml")["repos"][0]["hooks"][0]["id"] == "gradlint"


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXTS[page]):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_option_is_in_the_manual():
    manual = "".join(TEXTS.values())
    for name in (name for option in check.params for name in option.opts if name.startswith("--")):
        assert name in manual or f"`{name[2:]}`" in TEXTS["settings.md"], name


def test_the_manual_names_every_rule_and_no_other():
    assert set(re.findall(r"\bGL\d{3}\b", "".join(TEXTS.values()))) == set(rules())


def test_the_table_of_models_has_the_stored_counts():
    indexes = [json.loads(path.read_text()) for path in models.TABLE.glob("*/index.json")]
    stored = {(each["release"], f"{len(each['models']):,}", str(len(each["unbuilt"]))) for each in indexes}
    assert set(re.findall(r"\| ([\d.]+) \| ([\d,]+) \| (\d+) \|", TEXTS["models.md"])) == stored


def test_the_example_of_reading_the_table_of_models():
    failed, tried = doctest.testmod(models)
    assert tried and not failed
