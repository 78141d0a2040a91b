"""The manual's page, in pygls's client and in those of its editors that are installed."""

import json
import os
import pty
import re
import select
import shutil
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest
from server.editor import PATIENCE
from support import ROOT, write

pytestmark = pytest.mark.xdist_group("server")
PAGE = (ROOT / "docs/editor.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))


@pytest.fixture
def home(tmp_path):
    """The environment of a user who has only the page's files."""
    files = {"train.py": BLOCKS["python"], "init.lua": BLOCKS["lua"], "helix/languages.toml": BLOCKS["toml"]}
    write(tmp_path, files)
    folders = {f"XDG_{kind}_HOME": str(tmp_path) for kind in ("CONFIG", "CACHE", "DATA", "STATE")}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return os.environ | folders | {"PATH": path, "TERM": "xterm-256color"}


def test_the_table(editor, tmp_path):
    uri = editor.open(tmp_path / "train.py", BLOCKS["python"])
    rows = re.findall(r"^\| `(.*?)` \| (\w+) `(.*?)`", PAGE, re.MULTILINE)
    assert len(rows) == 5
    for at, kind, shown in rows:
        ask = {
            "diagnostic": lambda uri, _: editor.codes(uri),
            "hover": editor.hover,
            "action": editor.actions,
        }
        assert shown in ask[kind](uri, at)


@pytest.mark.skipif(not shutil.which("nvim"), reason="needs Neovim")
def test_neovim(home, tmp_path):
    command = ["nvim", "--clean", "--headless", "-l", Path(__file__).with_name("neovim.lua")]
    done = subprocess.run(command, cwd=tmp_path, env=home, capture_output=True, timeout=4 * PATIENCE)
    if done.returncode == 11:
        pytest.skip("needs Neovim 0.11")
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert (seen["code"], seen["underlined"]) == ("GL401", "p.grad.norm()")
    assert "cut at line 6" in seen["hover"]
    assert seen["lines"][6:8] == ["# gradlint: ignore[GL401]", "'🙂'; " + BLOCKS["python"].split("\n")[6]]


@pytest.mark.skipif(not shutil.which("hx"), reason="needs Helix")
def test_helix(home, tmp_path):
    terminal, its_side = pty.openpty()
    termios.tcsetwinsize(terminal, (50, 200))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_side)
    helix = subprocess.Popen(
        ["hx", "train.py:7:11"], cwd=tmp_path, env=home, start_new_session=True, **streams
    )

    def press(keys, then_shows):
        """Helix draws only the cells that change, so spaces may be missing."""
        os.write(terminal, keys.encode())
        screen, deadline = b"", time.monotonic() + PATIENCE
        while then_shows.replace(" ", "").encode() not in re.sub(rb"\x1b\[[\d;:?]*\w|\s", b"", screen):
            assert select.select([terminal], [], [], max(deadline - time.monotonic(), 0))[0], screen
            screen += os.read(terminal, 1 << 16)

    try:
        press("", then_shows="of frozen parameters")
        press("6gg k", then_shows="cut at line 6")
        press("\x037gg a", then_shows="ignore for this statement")
    finally:
        helix.terminate()
        helix.wait(PATIENCE)
        os.close(terminal)
        os.close(its_side)
