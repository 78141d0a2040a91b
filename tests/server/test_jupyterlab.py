"""JupyterLab finds the server by its entry point, and shows its diagnostics and hovers."""

import os

import pytest
from lab import IN_A_BROWSER, PATIENCE, chromium, jupyterlab
from nbformat.v4 import new_code_cell, new_markdown_cell
from playwright.sync_api import expect
from support import ROOT, write

from gradlint.core import data

pytestmark = [*IN_A_BROWSER, pytest.mark.slow]
NET = "import torch\ndef make():\n    return torch.nn.Linear(2, 1)\n"
CELLS = [
    new_markdown_cell("Not code: p.grad("),
    new_code_cell("!pip list\n%load_ext gradlint\nfrom net import make\n\n\nmodel = make()"),
    new_code_cell("%%gradcheck\nmodel.requires_grad_(False)"),
    new_code_cell("%%time\nscore = make()(x).detach()"),
    new_code_cell("score.backward()"),
    new_code_cell('mood = "🙂🙂"; norms = [p.grad.norm() for p in model.parameters()]'),
]


def test_a_notebook(tmp_path, monkeypatch):
    points = data.toml(ROOT / "pyproject.toml")["project"]["entry-points"]["jupyter_lsp_spec_v1"]
    installed = {  # as pip writes them, since the environment may be older than the checkout
        "site/checkout-1.dist-info/METADATA": "Name: checkout\nVersion: 1\n",
        "site/checkout-1.dist-info/entry_points.txt": "[jupyter_lsp_spec_v1]\ngradlint = {gradlint}\n".format(
            **points
        ),
    }
    write(tmp_path, {"net.py": NET, **installed})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    patience = {"timeout": PATIENCE * 1000}
    with chromium() as browser, jupyterlab(browser, tmp_path, finds_language_servers=True) as open_notebook:
        page = open_notebook("book", CELLS)
        underlined = page.locator(".cm-lintRange")
        expect(underlined).to_have_text(["score.backward()", "p.grad.norm()"], **patience)
        underlined.last.hover()
        expect(page.locator(".cm-diagnostic")).to_contain_text("`.grad` of frozen parameters", **patience)

        last = page.locator(".jp-CodeCell .cm-line").last
        box = last.get_by_text("parameters").bounding_box()
        page.keyboard.down("Control")
        told = page.locator(".lsp-hover", has_text="frozen at model.requires_grad_(False)")
        for attempt in range(PATIENCE):  # a move is dropped while an earlier one waits for its answer
            page.mouse.move(box["x"] - 20 - attempt % 2 * 10, box["y"] + box["height"] / 2)  # on `model`
            page.wait_for_timeout(1000)
            if told.count():
                break
        expect(told).to_be_visible()
        page.keyboard.up("Control")

        last.click()
        page.keyboard.press("End")
        page.keyboard.type("  # noqa: GL401")
        expect(underlined).to_have_count(1, **patience)
    assert not (tmp_path / ".virtual_documents").exists()
