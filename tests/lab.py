"""Real JupyterLab, in Chromium. GRADLINT_REQUIRE_BROWSER makes a missing Chromium a failure."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
import pytest
from nbformat.v4 import new_notebook
from playwright.sync_api import sync_playwright
from support import write

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
IN_A_BROWSER = [
    pytest.mark.skipif(not (CHROMIUM or os.environ.get("GRADLINT_REQUIRE_BROWSER")), reason="needs Chromium"),
    pytest.mark.xdist_group("browser"),
]

PATIENCE = 120  # seconds, for a busy machine
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]
SETTINGS = {
    "settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings": json.dumps(
        {"fetchNews": "false", "checkForUpdates": False}
    )
}


@contextmanager
def chromium():
    assert CHROMIUM, "chromium is not on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@contextmanager
def jupyterlab(browser, home, finds_language_servers=False):
    """A JupyterLab server, as a function that opens cells as a notebook."""
    token = secrets.token_hex()
    write(home, SETTINGS)
    folders = {
        "IPYTHONDIR": "ipython",
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--expose-app-in-browser"),
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        f"--LanguageServerManager.autodetect={finds_language_servers}",
    ]
    env = {**os.environ, **{name: str(home / folder) for name, folder in folders.items()}}
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options], cwd=home, env={**env, "JUPYTER_TOKEN": token}
    )

    def open_notebook(name, cells):
        kernel = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), home / f"{name}.ipynb")
        page = browser.new_page(viewport={"width": 1000, "height": 1200}, device_scale_factor=1.5)
        page.goto(f"{address}lab/workspaces/{name}/tree/{name}.ipynb?token={token}", timeout=PATIENCE * 1000)
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.isReady", timeout=PATIENCE * 1000
        )
        page.evaluate("jupyterapp.shell.collapseLeft()")
        return page

    try:
        address = _address(server, home / "runtime")
        yield open_notebook
    finally:
        server.terminate()
        server.wait(PATIENCE)


def _address(server, runtime):
    deadline = time.monotonic() + PATIENCE
    while not (started := [path for path in runtime.glob("jpserver-*.json") if path.stat().st_size]):
        assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
        time.sleep(0.1)
    return json.loads(started[0].read_text())["url"]
