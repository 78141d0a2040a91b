"""The manual's examples run, its links lead somewhere, and its tables are complete."""

import doctest
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from report.findings import finding, fix
from support import ROOT, write

from gradlint.cli.commands import command
from gradlint.core import models, settings
from gradlint.core.catalog import rules
from gradlint.report import json_format

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
MANUAL = "".join(TEXTS.values())
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [name for name, text in TEXTS.items() if "```console" in text])
def test_console_blocks_print_what_they_show(page, tmp_path):
    env = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    for language, text in BLOCK.findall(TEXTS[page]):
        if named := re.match(r"# (\S+\.\w+)\n", text):
            write(tmp_path, {named[1]: text})
        for line, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text * (language == "console"), re.M):
            done = subprocess.run(f"{line} 2>&1", shell=True, cwd=tmp_path, env=env, capture_output=True)
            printed = done.stdout.decode()
            assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


def test_the_hook_configuration_is_valid(tmp_path):
    from pre_commit.clientlib import load_config

    (text,) = (text for _, text in BLOCK.findall(TEXTS["README.md"]) if text.startswith("# .pre-commit"))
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


def flags_of(each):
    return {
        name for option in each.params for name in (*option.opts, *option.secondary_opts) if name[0] == "-"
    }


def test_every_command_and_option_is_in_the_manual():
    for name, each in command.commands.items():
        assert f"`gradlint {name}" in MANUAL
        for flag in flags_of(each):
            setting = f"`{flag[2:].removeprefix('no-')}`"
            assert re.search(rf"[ `]{flag}[ `]", MANUAL) or setting in TEXTS["settings.md"], flag


def test_the_commands_that_the_manual_shows_have_their_flags():
    shown = re.findall(r"(?:^|[`$:] ?)gradlint(?: ([a-z]+))?((?: -[^`#\n]*)?)", MANUAL, re.MULTILINE)
    assert ("run", " --steps 3 train.py") in shown
    for name, rest in shown:
        own = re.split(r"\w\.py\b", rest)[0]  # what follows the program is the program's
        known = {"--help", *flags_of(command.commands.get(name, command.commands["check"]))}
        assert set(re.findall(r"(?<= )--?[a-z][\w-]*", own)) <= known, rest


def test_every_setting_is_in_the_manual():
    rows = "".join(re.findall(r"^\| (`[a-z].*?) \|", TEXTS["settings.md"], re.MULTILINE))
    assert set(re.findall(r"`([\w-]+)`", rows)) == {"format", *settings._readers(ROOT)}


def keys_of(value):
    if isinstance(value, dict):
        return {*value, *keys_of(list(value.values()))}
    return {key for each in value for key in keys_of(each)} if isinstance(value, list) else set()


def test_every_json_key_is_in_the_manual():
    findings = [replace(finding(fix=fix()), ranks=(0,))]
    written = [json.loads(each(findings)) for each in (json_format.render, json_format.statistics)]
    documented = re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", TEXTS["output.md"].replace("```", ""))))
    assert {"ranks", "edits", "fixable_count"} <= keys_of(written) <= set(documented)


def test_the_manual_names_every_rule_and_no_other():
    assert set(re.findall(r"\bGL\d{3}\b", MANUAL)) == set(rules())


def test_the_table_of_models_has_the_stored_counts():
    indexes = [json.loads(path.read_text()) for path in models.TABLE.glob("*/index.json")]
    stored = {(each["release"], f"{len(each['models']):,}", str(len(each["unbuilt"]))) for each in indexes}
    assert set(re.findall(r"\| ([\d.]+) \| ([\d,]+) \| (\d+) \|", TEXTS["models.md"])) == stored


def test_the_example_of_reading_the_table_of_models():
    failed, tried = doctest.testmod(models)
    assert tried and not failed
