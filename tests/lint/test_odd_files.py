"""A file that is too large, or is not what its name says, gives one clear line and costs only itself."""

import os

import pytest
from support import lint, notebook, write

from gradlint.core.catalog import rule
from gradlint.sources import documents, reading

FAULT = rule("GL401").flagged[0]
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
CONFLICT = b"\n<<<<<<< HEAD\n1\n=======\n2\n>>>>>>> other\n"
ACCELERATE = b"distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}\n"
MERGES = b"a0: &a0 {k: 1}\n" + b"".join(
    b"a%d: &a%d {k%d: 1, <<: [*a%d, *a%d]}\n" % (n + 1, n + 1, n, n, n) for n in range(200)
)


def only_line(folder):
    write(folder, {"zz.py": FAULT})
    odd, usual = lint(folder)
    assert usual.code == "GL401"
    assert "\n" not in odd.message
    return (
        f"{os.path.basename(odd.span.filename)}:{odd.span.row} {odd.code} {odd.severity.value} {odd.message}"
    )


@pytest.mark.parametrize(
    ("name", "data", "starts", "says"),
    [
        ("a.py", LFS, "1 GL001 note", "Git LFS pointer"),
        ("a.ipynb", LFS, "1 GL001 note", "Git LFS pointer"),
        ("a.ipynb", b"", "1 GL001 note", "it is empty"),
        ("a.ipynb", notebook(FAULT).encode()[:-40], "1 GL001 error", "not valid JSON"),
        ("a.ipynb", b'{"cells": [' + CONFLICT + b"]}", "1 GL001 error", "merge conflict"),
        ("a.ipynb", b"[" * 200_000, "1 GL001 error", "nested too deeply"),
        ("a.ipynb", b'{"cells": ["\xe9"]}', "1 GL001 error", "cannot be decoded"),
        ("a.ipynb", b'{"cells": [{"cell_type": "code", "source": [1]}]}', "1 GL001 error", "cell 1"),
        ("a.ipynb", b'{"worksheets": [1]}', "1 GL001 error", "not a notebook"),
        ("a.ipynb", b"\0" * 4096, "1 GL001 error", "not valid JSON"),
        ("a.py", b"x = 1" + CONFLICT, "2 GL002 error", "merge conflict"),
        ("a.py", b"x = 1\n\0\0\0", "2 GL002 error", "NUL byte"),
        ("a.py", FAULT.encode("utf-16"), "1 GL001 error", "save it as UTF-8"),
        ("a.py", b"# coding: klingon\n", "1 GL001 error", "klingon"),
        ("a.py", b"# coding: hex\n", "1 GL001 error", "cannot be decoded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_odd_code(name, data, starts, says, tmp_path):
    (tmp_path / name).write_bytes(data)
    line = only_line(tmp_path)
    assert line.startswith(f"{name}:{starts}")
    assert says in line


@pytest.mark.parametrize(
    ("name", "data", "says"),
    [
        ("c.json", LFS, "Git LFS pointer"),
        ("c.json", b"", "it is empty"),
        ("c.json", b'{"zero_optimization": {"sta', "not valid JSON"),
        ("c.json", b'{"fp16": {"ena', "not valid JSON"),
        ("c.json", b'{"zero_optimization": {' + CONFLICT + b"}}", "merge conflict"),
        ("c.json", b'{"zero_optimization": ' + b"[" * 100_000, "nested too deeply"),
        ("c.json", b" " * (reading.MOST_LAUNCH + 1), "limit"),
        ("c.yaml", ACCELERATE + b"a: " + b"[" * 100_000, "nested too deeply"),
        ("c.yaml", ACCELERATE + MERGES, "expands to more than"),
        ("c.yaml", ACCELERATE + b"a: !!bool perhaps", "not valid YAML"),
        ("c.yaml", ACCELERATE + b"a: \0", "not valid YAML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_odd_configurations(name, data, says, tmp_path):
    launch = "deepspeed t.py --deepspeed" if name == "c.json" else "accelerate launch t.py --config_file"
    write(tmp_path, {"t.py": "x = 1", "run.sh": f"{launch} {name}"})
    (tmp_path / name).write_bytes(data)
    line = only_line(tmp_path)
    assert line.startswith(f"{name}:1 GL004 note")
    assert says in line
    assert [finding.code for finding in lint(tmp_path / "run.sh")] == ["GL004"]


def test_a_configuration_that_the_code_names(tmp_path):
    write(
        tmp_path,
        {"t.py": "from transformers import *\nTrainer(args=TrainingArguments(deepspeed='c.json')).train()"},
    )
    (tmp_path / "c.json").write_bytes(LFS)
    assert only_line(tmp_path).startswith("c.json:1 GL004 note")


def test_data_files_and_aliases_give_no_note(tmp_path):
    aliases = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    config = f"{aliases}distributed_type: DEEPSPEED\ndeepspeed_config: {{zero_stage: *a60}}"
    launch = "accelerate launch --config_file c.yaml t.py --data data.json"
    write(tmp_path, {"t.py": "x = 1", "run.sh": launch, "c.yaml": config})
    (tmp_path / "data.json").write_bytes(LFS)
    assert lint(tmp_path) == []


@pytest.mark.skipif(os.name != "posix", reason="needs FIFOs and links")
@pytest.mark.parametrize(("name", "code"), [("a.py", "GL001"), ("a.ipynb", "GL001"), ("a.sh", "GL004")])
@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda path: os.mkfifo(path), "not a regular file"),
        (lambda path: path.symlink_to("gone"), "link to a file that does not exist"),
    ],
)
def test_what_is_no_file(name, code, make, says, tmp_path):
    make(tmp_path / name)
    line = only_line(tmp_path)
    assert line.startswith(f"{name}:1 {code}")
    assert says in line


def test_a_file_without_permission(tmp_path):
    (tmp_path / "a.py").touch(mode=0)
    if os.access(tmp_path / "a.py", os.R_OK):
        pytest.skip("this user can read anything")
    assert "Permission denied" in only_line(tmp_path)


@pytest.mark.parametrize(("name", "most"), [("a.py", 5), ("a.ipynb", 200)])
def test_a_large_file_is_refused_by_its_size(name, most, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(most * 1_000_000 + 1)
    line = only_line(tmp_path)
    assert line.startswith(f"{name}:1 GL001 error")
    assert line.endswith(f"is {most} MB")


def test_the_limit_on_code_is_exact(tmp_path):
    most = "#" * reading.MOST_CODE
    assert documents.chunks(tmp_path / "a.py", most.encode())[0].python == most
    assert documents.chunks(tmp_path / "a.ipynb", notebook(f"md:{most}", most).encode())[0].python == most
    with pytest.raises(reading.Unreadable, match="5,000,001 bytes"):
        documents.chunks(tmp_path / "a.py", most.encode() + b"#")
    with pytest.raises(reading.Unreadable, match="5,000,001 bytes of code"):
        documents.chunks(tmp_path / "a.ipynb", notebook(most, "#").encode())
