"""The readers of launch scripts, configurations and cells, on generated text.

Set GRADLINT_FUZZ to a number of examples for a longer run, with new ones each time.
"""

import json
import os
import shlex
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gradlint.core.settings import Settings
from gradlint.sources import cells, documents, lines, shell
from gradlint.sources.launch import Launches
from gradlint.sources.project import Project

LONGER = int(os.environ.get("GRADLINT_FUZZ", "0"))
fuzz = settings(
    max_examples=LONGER or 150,
    derandomize=not LONGER,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
SHELL = [
    *" \t\n\r\f\0\u2028\"'`\\#$(){}[];&|=<>~/-é",
    *("\\\n", "$(", "${A:-", "$A", '"${A[@]}"', "A=", "A+=", "A=(", "A := ", "cd ", "export ", "../", "-m "),
    *("python train.py ", "accelerate launch ", "--deepspeed ", "--config_file=", "--use_deepspeed "),
    *("--zero_stage ", "²", "3", "ds.json ", "a.yaml ", "train.py ", "x" * 300),
]
IPYTHON = [
    *" \t\n\r\f\u2028\"'\\#()[]{}!%?=:,;/x",
    *(
        '"""',
        "\\\n",
        "\n    ",
        "%time ",
        "%%time\n",
        "%%bash\n",
        "%%writefile a.py\n",
        "%%writefile -a a.py\n",
    ),
    *("pip install ", "cd ..", "%cd ", "%run ", ">>> ", "... ", "In [1]: ", "x = ", "if x:", "# %%\n"),
    "!python a.py --deepspeed ",
]
KEYS = ["zero_optimization", "stage", "distributed_type", "deepspeed_config", "deepspeed_config_file"]
values = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["DEEPSPEED", "ds.json", "a.yaml", "3", "\0"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*KEYS, "zero_stage"]), inner)
    ),
    max_leaves=8,
)


def soup(pieces):
    return st.lists(st.sampled_from(pieces), max_size=40).map("".join)


def launches_of(folder, files):
    files = {"train.py": "", "ds.json": '{"zero_optimization": {"stage": 3}}', "a.yaml": "", **files}
    project = Project(Settings(folder), {folder / name: text.encode() for name, text in files.items()})
    project.files = list(project.disk.overlay)
    return Launches(project)


def assert_sound(launches):
    zeros = [zero for each in launches.by_script.values() for zero in each if zero]
    assert {zero.stage for zero in zeros} <= {None, 0, 1, 2, 3}
    assert all(step.site.span().line.strip() for zero in zeros for step in zero.why[:1])
    assert not any(note.fails or "\n" in note.message for note in launches.notes.values())


@fuzz
@given(soup(SHELL) | st.text(), st.sampled_from(["run.sh", "Makefile"]))
def test_any_script_is_read(tmp_path, text, name):
    assert_sound(launches_of(tmp_path, {name: text}))
    rows = [command.row for command in shell.commands(text)]
    assert rows == sorted(rows)
    assert all(1 <= row <= text.count("\n") + 1 for row in rows)


@fuzz
@given(values.map(json.dumps) | soup([*"{}[]:,\"'#/*\n -&!|>3", "'''", "<<: ", *KEYS]))
def test_any_configuration_is_read(tmp_path, text):
    script = "deepspeed train.py --deepspeed ds.json\naccelerate launch --config_file a.yaml train.py"
    launches = launches_of(tmp_path, {"run.sh": script, "ds.json": text, "a.yaml": text})
    assert_sound(launches)
    assert len(launches.by_script[tmp_path / "train.py"]) == 2


@fuzz
@given(
    st.lists(st.text("ab1/._-=#:,'\"*é", min_size=1, max_size=6), max_size=4),
    st.sampled_from([" ", "\t", " \\\n  ", " \\\r\n\t"]),
    st.sampled_from(["ds.json", "'ds.json'", '"$C"', "${C}", "${D:-ds.json}", "$(dirname $(pwd))/ds.json"]),
    st.lists(st.sampled_from(["", "# it's \"", "echo ${#C} $#", 'echo "a \\" # b"', "A=(\n 1 # )\n)", "\f"])),
)
def test_a_launch_is_found_however_it_is_written(tmp_path, words, space, config, before):
    head = "\n".join(["C=ds.json", *before, ""])
    command = ["deepspeed", "train.py", *map(shlex.quote, words), "n$#", "--deepspeed", config]
    (zero,) = launches_of(tmp_path, {"run.sh": head + space.join(command)}).by_script[tmp_path / "train.py"]
    assert (zero.stage, zero.why[0].site.span().row) == (3, head.count("\n") + 1)


@fuzz
@given(st.lists(soup(IPYTHON), min_size=1, max_size=3))
def test_any_cell_keeps_its_rows(tmp_path, sources):
    content = {"cells": [{"cell_type": "code", "source": source} for source in sources]}
    path, launches = tmp_path / "a.ipynb", launches_of(tmp_path, {})
    launches.read_chunks(
        path, documents.with_appends_joined(documents.chunks(path, json.dumps(content).encode()))
    )
    assert_sound(launches)
    for chunk in (documents.cell("", 1, source) for source in sources):
        assert chunk.python.count("\n") == chunk.text.count("\n")
        assert chunk.python == chunk.text or lines.syntax_error(chunk.text)


RUNS = [" ", "a", "\n", "\\\n", '"', "'", "(", "{", "$(", "$( ", "${A:-", "`", "a ", "a=", "#", "?", "cd a\n"]


@pytest.mark.parametrize(
    "run", [*RUNS, "A=$A$A\n", "A+=$A\n", "$A", "ls a(\n", "# a\n", "%%time\n"], ids=repr
)
def test_long_text_takes_linear_time(run):
    start = time.process_time()
    for lead in ("", "A=abc\npython $(", "!"):
        text = lead + run * (20_000 // len(run))
        assert sum(len(word) for each in shell.commands(text) for word in each.words) < 2_000_000
        assert cells.translate(text).python.count("\n") == text.count("\n")
    assert time.process_time() - start < 3
