"""How jupyter-lsp finds the server. It is read in every Jupyter server, also without the `server` extra."""

from __future__ import annotations

from importlib.util import find_spec

from gradlint.lint.processes import python_running

# JupyterLab uses one server for Python: of equal ranks, the first by name. This name comes after pylsp,
# pyright and ruff, so that installing gradlint does not take their completions away.
NAME = "torch-gradlint"


def specs(_manager: object) -> dict[str, dict[str, object]]:
    if not find_spec("pygls"):
        return {}
    return {
        NAME: {
            "version": 2,
            "display_name": "gradlint",
            "argv": python_running("gradlint.server.protocol"),
            "languages": ["python"],
            "mime_types": ["text/python", "text/x-python", "text/x-ipython"],
            "requires_documents_on_disk": False,
        }
    }
