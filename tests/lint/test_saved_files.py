"""Scripts, notebooks and launch files as people save them."""

import json
import shutil
import subprocess
import sys

import pytest
from support import CASES, lint, notebook, write

from gradlint import check
from gradlint.core.catalog import rule
from gradlint.sources import documents

FAULT = rule("GL401").flagged[0]  # on row 6, from column 10
SETUP, _, USE = FAULT.strip().rpartition("\n")
SHARDED = """\
import transformers
(args,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
model = transformers.AutoModelForCausalLM.from_pretrained("base")
print(model.get_input_embeddings().weight.shape)
"""  # a fault on row 4, from column 7, under ZeRO stage 3 alone
STAGE_3 = '{\n  "zero_optimization": {\n    "stage": 3\n  }\n}\n'
ACCELERATE = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n"
LAUNCH = "deepspeed train.py --deepspeed ds.json"
NEW_SYNTAX = {
    "nested quotes": 'print(f"{d["a"]}")',
    "a field on two rows": 'print(f"{a +\n  b}")',
    "type parameters": "class Box[T]:\n    def get[U](self, u: U): return u",
    "a type statement": "type Pair[T] = tuple[T, T]",
    "a default type": "@cache\ndef first[T = int](x: T):\n    return x",
    "a template string": 'print(t"{a}")',
    "except without brackets": "try:\n    pass\nexcept KeyError, ValueError:\n    pass",
}


def places(findings):
    return [(each.code, each.span.cell, each.span.row, each.span.column) for each in findings]


def named(cases):
    return [pytest.param(*(v if isinstance(v, tuple) else (v,)), id=name) for name, v in cases.items()]


def lint_cells(folder, *sources):
    (folder / "a.ipynb").write_text(notebook(*sources))
    return lint(folder)


SCRIPTS = {
    "BOM": FAULT.encode("utf-8-sig"),
    "CRLF": FAULT.replace("\n", "\r\n").encode(),
    "CR": FAULT.replace("import torch\n\n", "# a\nimport torch; f(encoding=x)\n")
    .replace("\n", "\r")
    .encode(),
    "coding line": FAULT.replace("import torch\n\n", "# coding: latin-1\nimport torch # é\n").encode(
        "latin-1"
    ),
    "form feed": FAULT.replace("\n\n", "\n\f\n").encode(),
    "separators in a string": FAULT.replace("\n\n", "\ns = 'a\u2028b\x85c\x1cd\v'\n").encode(),
    "non-ASCII names": FAULT.replace("norms", "größe").replace("model", "模型").encode(),
    "no last newline": FAULT.rstrip().encode(),
}


@pytest.mark.parametrize("saved", named(SCRIPTS))
def test_scripts(saved, tmp_path):
    (tmp_path / "données").mkdir()
    (tmp_path / "données/é 训练.py").write_bytes(saved)
    (found,) = lint(tmp_path)
    assert (places([found]), found.span.excerpt) == ([("GL401", None, 6, 10)], "p.grad.norm()")


def test_a_tab_is_one_column(tmp_path):
    (tmp_path / "a.py").write_text(f"{SETUP}\nif True:\n\t{USE}\n")
    assert places(lint(tmp_path)) == [("GL401", None, 7, 11)]


@pytest.mark.parametrize("new", named(NEW_SYNTAX))
def test_new_syntax(new, tmp_path):
    (tmp_path / "a.py").write_text(f"{FAULT}{new}\n")
    found = lint_cells(tmp_path, SETUP, f"!ls\n{USE}\n{new}\n%pwd")
    assert places(found) == [("GL401", 2, 2, 10), ("GL401", None, 6, 10)]


@pytest.mark.parametrize("mistake", ["def f(:", "x = (1,", "x = 'open", "  x = 1", "print 'a'"])
@pytest.mark.parametrize("new", named(NEW_SYNTAX))
def test_new_syntax_is_not_blamed_for_a_mistake(new, mistake, tmp_path):
    (tmp_path / "a.py").write_text(f"{new}\ny = 1\n{mistake}\n\nz = 2\n")
    assert [(each.code, each.span.row) for each in lint(tmp_path)] == [("GL002", new.count("\n") + 3)]


PERCENT_SCRIPTS = {
    "plain": "# %% [markdown]\n# Words\n# %%\n",
    "commented": "# %%\n# %matplotlib inline\n# !pip install x\n",
    "bare": "# %%\n%matplotlib inline\n!pip install \\\n  x\npip install y\n",
    "cell magics": "#%% shell\n%%bash\nls -l ~\n\n# %%\n%%time\n",
    "a marker in a string": 's = """\n# %%\n!"""\n',
}


@pytest.mark.parametrize("middle", named(PERCENT_SCRIPTS))
def test_percent_scripts(middle, tmp_path):
    (tmp_path / "a.py").write_text(f"{SETUP}\n{middle}{USE}\n")
    assert places(lint(tmp_path)) == [("GL401", None, 6 + middle.count("\n"), 10)]


def test_a_plain_script_has_no_magics(tmp_path):
    write(tmp_path, {"a.py": "x = 1\n!ls\n"})
    assert places(lint(tmp_path)) == [("GL002", None, 2, 1)]


def version_3(*sources):
    cells = [{"cell_type": "code", "input": text.split("\n"), "language": "python"} for text in sources]
    heading = {"cell_type": "heading", "level": 1, "source": ["Title"]}
    return {"nbformat": 3, "worksheets": [{"cells": [heading]}, {"cells": cells}]}


def version_4(about=None, lines=False, **fields):
    sources = [text.splitlines(True) if lines else text for text in (SETUP, f"\n{USE}")]
    cells = [{"cell_type": "code", "source": source, **fields} for source in sources]
    return {"nbformat": 4, "metadata": about, "cells": [{"cell_type": "code", "source": None}, *cells]}


NOTEBOOKS = {
    "version 3": version_3(SETUP, f"\n{USE}"),
    "string sources": version_4(),
    "lists of lines": version_4(lines=True),
    "null fields": version_4({"kernelspec": None}, metadata=None, outputs=None, id=None, attachments=None),
    "odd fields": version_4({"language_info": []}, metadata={"tags": 3, "vscode": 1}, outputs=[7], more=1),
    "no version": {"cells": version_4()["cells"]},
    "a kernel with no language": version_4({"kernelspec": {"name": "conda-env-py"}}),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", named(NOTEBOOKS))
def test_notebooks(content, encoding, tmp_path):
    (tmp_path / "é.ipynb").write_text(json.dumps(content, indent=1), encoding, newline="\r\n")
    assert places(lint(tmp_path)) == [("GL401", 3, 2, 10)]


@pytest.mark.parametrize(
    "content",
    [
        version_4({"kernelspec": {"name": "ir", "language": "R"}}),
        version_4({"language_info": {"name": "julia"}}),
        version_4({"kernelspec": {"name": "julia-1.9"}}),
        version_4(metadata={"vscode": {"languageId": "sql"}}),
    ],
)
def test_other_languages_are_skipped(content, tmp_path):
    (tmp_path / "a.ipynb").write_text(json.dumps(content))
    assert lint(tmp_path) == []


CELLS = {
    "line magics": ("%matplotlib inline\nx = %env A\na, b = !ls\n@", 4, 10),
    "automatic magics": ("pip install -q x\ncd ..\nls\nls -l ~/x\n@", 5, 10),
    "Python that looks like them": ("run = 1\ncat = (run\n  % 2)\ncat if run else 0\n@", 5, 10),
    "continued commands": ('!echo it\'s ( \\\r\n  one\r\n%pip install \\\n x\nd["k"] = !a \\\n b\n@', 7, 10),
    "commands in a block": ("for n in range(2):\n    !echo {n}\n    @", 3, 14),
    "commands in a string": ("s = '''\n!a \\\n%time b'''; t = '\u2028!c\f'\n@", 4, 10),
    "many commands": ("!ls\n" * 600 + "@", 601, 10),
    "help": ("torch.nn?\n??torch\n%time?\n@  # why?", 4, 10),
    "await": ("await job()\nasync with lock:\n    pass\n@", 4, 10),
    "lone CR": ("x = 1\r@", 2, 10),
    "indented": ("\n  # note\n  x = 1\n  @", 4, 12),
    "prompts": (">>> if True:\n...     x = 1\n...\n>>> @", 4, 14),
    "%time": ("%time @", 1, 16),
    "a timed value": (USE.replace("= ", "= %time "), 1, 16),
    "%%time": ("%%time\n\n@", 3, 10),
    "%%timeit": ("%%timeit -n 1\n@", 2, 10),
    "%%prun": ("%%prun -s cumulative\n@", 2, 10),
    "%%python": ("%%python\n@", 2, 10),
    "stacked": ("\n%%capture out\n%%time\n!ls\n@", 5, 10),
    "after comments": ("#@title Train\n\n%%capture\n# more\n%%time\n@", 6, 10),
}


@pytest.mark.parametrize(("source", "row", "column"), named(CELLS))
def test_cells(source, row, column, tmp_path):
    source = USE.join(source.rsplit("@", 1))
    (found,) = lint_cells(tmp_path, "md: # Title", SETUP, source)
    assert (places([found]), found.span.excerpt) == ([("GL401", 3, row, column)], "p.grad.norm()")


@pytest.mark.parametrize("text", ["Now we train it.", "Epoch 1: 100%|███| 3/3 [00:01<00:00]", "x = '\ud800"])
def test_prose_and_output_cost_only_their_cell(text, tmp_path):
    skipped, found = lint_cells(tmp_path, SETUP, text, "# c\n%%html\n<b>it's</b>", USE)
    assert places([skipped, found]) == [("GL003", 2, 1, 1), ("GL401", 4, 1, 10)]
    assert not skipped.fails


@pytest.mark.parametrize("magic", ["writefile a.py", "python"])
def test_a_replay_does_not_run_a_body_that_the_kernel_would_not(magic):
    assert documents.cell("", 1, f"%%{magic}\nx = 1").python.startswith("get_ipython().run_cell_magic(")


def test_a_usual_notebook_needs_no_slow_import():
    probe = (
        "import sys, pathlib; from gradlint.sources import documents, launch;"
        "documents.chunks(pathlib.Path('a.ipynb'), sys.stdin.buffer.read());"
        "print(*{'IPython', 'nbformat', 'yaml', 'hjson'} & sys.modules.keys())"
    )
    cells = notebook("!pip install x", "%%time\n%cd ..", FAULT)
    assert subprocess.check_output([sys.executable, "-c", probe], input=cells, text=True) == "\n"


def test_a_notebook_can_launch_a_script(tmp_path):
    shutil.copytree(CASES / "zero3-embedding/broken", tmp_path, dirs_exist_ok=True)
    (tmp_path / "run.sh").unlink()
    (found,) = lint_cells(tmp_path, "x = 1\n!deepspeed train.py \\\n  --deepspeed ds_config.json")
    assert (found.code, found.severity, found.related[2].span.cell) == ("GL801", "error", 1)


LAUNCHES = {
    "!": [f"!{LAUNCH}"],
    "%run": ["%run train.py --deepspeed ds.json"],
    "%%bash": [f"# go\n%%bash\nC=ds.json\n{LAUNCH.replace('ds.json', '$C')}"],
    "Colab's folder": ["!deepspeed /content/train.py --deepspeed ./ds.json"],
    "unknown values": ["!deepspeed --num_gpus {n + 1} {here}/train.py --deepspeed $root/ds.json"],
    "a shell for each line": [f"!cd elsewhere\n!{LAUNCH}"],
    "a script": [f"%%writefile go.sh\n{LAUNCH}", "!bash go.sh"],
    "YAML": [f"%%writefile a.yaml\n{ACCELERATE}", "!accelerate launch --config_file a.yaml train.py"],
}


@pytest.mark.parametrize("launch", named(LAUNCHES))
def test_written_files_are_launched(launch, tmp_path):
    written = f"%%writefile train.py\n{SHARDED}", f"%%writefile ds.json\n{STAGE_3}"
    (found,) = lint_cells(tmp_path, *written, *launch)
    assert (places([found]), found.severity) == ([("GL801", 1, 5, 7)], "error")
    assert {span.filename for span in found.spans} == {str(tmp_path / "a.ipynb")}
    (stage,) = (place.span for place in found.related if place.message == "ZeRO stage 3")
    assert (stage.cell, stage.row) == (3 if "yaml" in launch[0] else 2, 4)


@pytest.mark.parametrize(
    "options", ["--deepspeed {config}", "--deepspeed ds{n}.json", "--deepspeed $config", "--deepspeed ${c}"]
)
def test_a_variable_in_a_launch_is_unknown(options, tmp_path):
    write(tmp_path, {"train.py": "x = 1", "ds.json": STAGE_3, "{config}": STAGE_3, "ds{n}.json": STAGE_3})
    assert places(lint_cells(tmp_path, "x = 1", f"\n!deepspeed train.py {options}")) == [("GL004", 2, 2, 1)]


def test_an_unknown_stage_is_not_the_default(tmp_path):
    write(tmp_path, {"train.py": "x = 1"})
    found = lint_cells(tmp_path, "!accelerate launch --use_deepspeed --zero_stage {stage} train.py")
    assert places(found) == [("GL004", 1, 1, 1)]


def test_cd_moves_the_kernel(tmp_path):
    write(tmp_path, {"src/train.py": SHARDED, "src/ds.json": STAGE_3})
    assert places(lint_cells(tmp_path, "%cd clone\n%cd src", f"!{LAUNCH}")) == [("GL801", None, 4, 7)]


def test_appended_cells_are_one_file(tmp_path):
    first, second = f"%%writefile t.py\n{SETUP}\nif True:", f'%%writefile -a "./t.py"\n    {USE}\n'
    assert places(lint_cells(tmp_path, first, "x = 1", second)) == [("GL401", 3, 2, 14)]
    assert places(lint_cells(tmp_path, first, second, "%%writefile -a t.py\n\n)")) == [("GL003", 3, 3, 1)]


def test_a_comment_suppresses_in_an_appended_cell(tmp_path):
    cells = f"%%writefile t.py\n{SETUP}", f"%%writefile -a t.py\n{USE}  # noqa: GL401\n{USE}"
    (tmp_path / "a.ipynb").write_text(notebook(*cells))
    assert places(check(tmp_path)) == [("GL401", 2, 3, 10)]


def test_a_launch_takes_the_file_as_last_written(tmp_path):
    script, config = f"%%writefile train.py\n{SHARDED}", f"%%writefile ds.json\n{STAGE_3}"
    cells = script, config, f"!{LAUNCH}", script, config.replace("3", "2"), f"!{LAUNCH}"
    assert places(lint_cells(tmp_path, *cells)) == [("GL801", 1, 5, 7)]


@pytest.mark.parametrize(
    ("name", "imports"), [("log.py", "import log"), ("tools/log.py", "from tools import log")]
)
def test_a_written_module_belongs_to_its_notebook(name, imports, tmp_path):
    module = f"%%writefile {name}\ndef show(model):\n    "
    for book, body in {"a": "pass", "b": USE, "c": "pass"}.items():
        text = notebook(module + body, f"{SETUP}\n{imports}\nlog.show(model)")
        (tmp_path / f"{book}.ipynb").write_text(text)
    write(tmp_path, {"d.py": f"{SETUP}\n{imports}\nlog.show(model)"})
    (found,) = lint(tmp_path)
    assert (places([found]), found.severity) == ([("GL401", 1, 3, 14)], "error")
    assert {span.filename for span in found.spans} == {str(tmp_path / "b.ipynb")}


def test_a_written_script_does_not_share_the_kernels_names(tmp_path):
    found = lint_cells(tmp_path, SETUP, f"%%writefile t.py\n{USE}")
    assert not any(each.fails for each in found)


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("name", "config"), [("ds.json", STAGE_3), ("a.yaml", ACCELERATE)])
def test_launch_files(name, config, encoding, newline, tmp_path):
    command = LAUNCH if name == "ds.json" else "accelerate launch --config_file a.yaml train.py"
    write(tmp_path, {"train.py": SHARDED})
    (tmp_path / name).write_text(f"# réglages\n{config}", encoding, newline=newline)
    script = "# é\f\n" + command.replace(" --", " \\\n\t--")
    (tmp_path / "run.sh").write_text(script, encoding, newline=newline)
    (found,) = lint(tmp_path)
    rows = {place.message: place.span.row for place in found.related}
    assert (found.severity, rows["launched under DeepSpeed here"], rows["ZeRO stage 3"]) == ("error", 2, 4)
