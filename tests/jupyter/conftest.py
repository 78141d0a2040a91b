import nbformat
import pytest
from nbclient import NotebookClient


def shown(cell):
    """A cell's output as plain text."""
    parts = (
        o.get("text") or o.get("data", {}).get("text/plain") or o.get("evalue", "") for o in cell.outputs
    )
    return "\n".join(parts)


@pytest.fixture
def execute(tmp_path):
    """Run a notebook in a real kernel. Each cell gains `shown`."""

    def run(notebook):
        client = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}})
        # Its imitation of an `Output` widget sends on the socket where it awaits a reply, and may miss that.
        client.comm_open_handlers.clear()
        client.execute()
        cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
        for cell in cells:
            cell["shown"] = shown(cell)
        return cells

    return run


@pytest.fixture
def kernel(execute):
    """Run sources as In[1], In[2], ... One that ends in "# raises" may raise."""

    def run(*sources):
        tags = [["raises-exception"] if source.endswith("# raises") else [] for source in sources]
        cells = [
            nbformat.v4.new_code_cell(s, metadata={"tags": t}) for s, t in zip(sources, tags, strict=True)
        ]
        return execute(nbformat.v4.new_notebook(cells=cells))

    return run
