"""A place in a cell becomes the place of the same text in the saved file."""

import json
import os

import pytest
from report.findings import span

from gradlint.core.finding import Span
from gradlint.sources.notebook_json import Literal, Locator, cell_literals

LINE = '\tname = "é😀\\\\"; out = model.generate(x)'
ROWS = ["%%time", LINE, "", LINE, "loss.backward()"]
SOURCE = "\n".join(ROWS)
SOURCES = {
    "lines": SOURCE.splitlines(keepends=True),
    "string": SOURCE,
    "crlf": SOURCE.replace("\n", "\r\n").splitlines(keepends=True),
    "uneven": [SOURCE[:9], "", SOURCE[9:]],
}
SAVES = {
    "jupyter": lambda saved: json.dumps(saved, indent=1, ensure_ascii=False),
    "escaped": lambda saved: json.dumps(saved, indent="\t", sort_keys=True),
    "one line": lambda saved: json.dumps(saved, separators=(",", ":")),
    "windows": lambda saved: "\ufeff" + json.dumps(saved, indent=2).replace("\n", "\r\n"),
}


def version_4(source):
    """The same text also stands in other cells, in outputs and in metadata."""
    decoy = {"source": source, "cells": [{"source": source}]}
    code = {"cell_type": "code", "metadata": decoy, "outputs": [decoy], "source": source}
    cells = [{"cell_type": "markdown", "source": source}, {"cell_type": "raw"}, code, code]
    return {"metadata": decoy, "cells": cells, "nbformat": 4}


def version_3(source):
    text, code = {"cell_type": "heading", "source": source}, {"cell_type": "code", "input": source}
    return {"worksheets": [{"cells": [text, text]}, {"cells": [code, code]}], "nbformat": 3}


def check(path, layout, source, save):
    """Put a mark in place of the span that was found, and see where in the notebook it turns up."""
    path.write_bytes(save(layout(source)).encode())
    found = Locator().in_file(span(path, LINE, "generate", row=4, cell=3))
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    line = lines[found.row - 1]
    lines[found.row - 1] = f"{line[: found.column - 1]}MARK{line[found.end_column - 1 :]}"
    saved = json.loads("\n".join(lines))
    marked = saved["cells"][2]["source"] if "cells" in saved else saved["worksheets"][1]["cells"][0]["input"]
    assert "".join(marked) == "MARK".join("".join(source).rsplit("generate", 1))
    assert found.end_row == found.row


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("source", SOURCES)
def test_nbformat_4(tmp_path, source, save):
    check(tmp_path / "a.ipynb", version_4, SOURCES[source], SAVES[save])


@pytest.mark.parametrize("source", [SOURCES["lines"], SOURCE, ROWS], ids=["lines", "string", "no line ends"])
def test_nbformat_3(tmp_path, source):
    check(tmp_path / "a.ipynb", version_3, source, SAVES["jupyter"])


def test_a_span_of_several_rows_covers_their_lines(tmp_path):
    path = tmp_path / "a.ipynb"
    path.write_text('{"cells": [{"source": [\n"f(\\n",\n"  x)"\n]}]}')
    assert Locator().in_file(Span(str(path), 1, 1, 1, 2, 5, "f(")) == Span(str(path), None, 2, 2, 3, 6)
    assert Locator().in_file(Span(str(path), 1, 2, 1, 2, 1)) == Span(str(path), None, 3, 2, 3, 2)


@pytest.mark.parametrize(
    "saved",
    [
        b"",
        b"[]",
        b"{}",
        b"\xff",
        b'{"cells": [{"source": ["x = ',
        b'{"cells": 3}',
        b'{"cells": []}',
        b'{"cells": [{"source": [1]}]}',
        b'{"cells": [{"source": []}]}',
        b'{"cells": [{"source": "x = 1"}]}',
        b'{"cells": [{"source": "x = 1\\ny = 2"}]}',
        pytest.param(b'{"cells": ' + b"[" * 200_000, id="deep"),
    ],
)
def test_a_file_that_differs_has_no_place(tmp_path, saved):
    (tmp_path / "a.ipynb").write_bytes(saved)
    assert Locator().in_file(span(tmp_path / "a.ipynb", row=2, cell=1)) is None


@pytest.mark.skipif(os.name == "nt", reason="needs a named pipe")
def test_a_pipe_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "a.ipynb")
    assert Locator().in_file(span(tmp_path / "a.ipynb", cell=1)) is None


def test_offsets_count_a_bom_that_was_kept():
    assert cell_literals('\ufeff{"cells":[{"source":"a\\n"},{}]}') == [[Literal(21, 26, "a\n")], []]
