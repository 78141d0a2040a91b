"""A traced run shows that it is alive on a terminal, and leaves a pipe alone."""

import re

from support import gradlint, in_a_terminal, write

WAITS = """
import os, threading, time, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
for step in range(4):
    optimizer.zero_grad()
    model(torch.ones(2)).backward()
    optimizer.step()
print("threads:", threading.active_count())
while not os.path.exists("seen") and (step := step + 1) < 2000:
    time.sleep(0.05)
"""


def test_a_terminal_gets_whole_lines_beside_the_programs_own(tmp_path):
    def release(process, text):
        if "traced 4 backward passes and 4 optimizer steps" in text:
            (tmp_path / "seen").touch()

    write(tmp_path, {"a.py": WAITS})
    status, text = in_a_terminal(tmp_path, release, ["run", "--no-lint", "a.py"])
    assert (status, "threads: 1" in text) == (0, True)
    assert re.search(r"gradlint, at 0:0\d:\d\d: traced 4 backward passes and 4 optimizer steps\r\n", text)


def test_a_pipe_gets_none(tmp_path):
    write(tmp_path, {"a.py": "import time\ntime.sleep(2.5)"})
    assert gradlint("run", "a.py", cwd=tmp_path).stderr == ""
