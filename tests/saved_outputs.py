"""What is saved of a notebook's run, and what of that is the same on every machine."""

import re
from collections import defaultdict
from itertools import count

import nbformat
from nbformat.v4 import new_code_cell, new_notebook, new_output

ANCHOR = re.compile(r"gradlint-[0-9a-f]{12}")
# The device, and all that comes of arithmetic: figures, the scale, and the sizes of bars.
VARYING = re.compile(
    r"(?<=running on )\w+|-?\d+\.\d+(e[-+]\d+)?|\b1e-?\d+|[▁-█]|(?<=border-bottom:)\d+(?=px solid\")"
)


def to_save(executed):
    """Without what tells of one machine or one run: warnings, times, versions and random ids."""
    cells = [
        new_code_cell(
            cell.source,
            id=cell.id,
            metadata={key: value for key, value in cell.metadata.items() if key != "execution"},
            execution_count=cell.execution_count,
            outputs=_joined(each for each in cell.outputs if each.get("name") != "stderr"),
        )
        if cell.cell_type == "code"
        else cell
        for cell in executed.cells
    ]
    text = nbformat.writes(new_notebook(cells=cells, metadata={"kernelspec": executed.metadata.kernelspec}))
    numbers = defaultdict(count().__next__)
    return nbformat.reads(ANCHOR.sub(lambda found: f"gradlint-{numbers[found[0]]}", text), 4)


def _joined(outputs):
    """Timing decides where printed text is split."""
    joined = []
    for each in outputs:
        if each.output_type == "stream":
            is_continued = joined and joined[-1].output_type == "stream"
            each = new_output(
                "stream", name="stdout", text=(joined.pop().text if is_continued else "") + each.text
            )
        joined.append(each)
    return joined


def comparable(notebook):
    """The lines of its outputs. Padding depends on the width of figures, so it does not count."""
    lines = []
    for cell in (each for each in notebook.cells if each.cell_type == "code"):
        lines.append(f"In[{cell.execution_count}]")
        for output in cell.outputs:
            texts = output.get("data", {}).values() or [
                output.get("text") or f"{output.ename}: {output.evalue}"
            ]
            lines += (line for text in texts for line in re.split(r"\n|(?=<div)", VARYING.sub("#", text)))
    return [" ".join(line.split()) for line in lines]
