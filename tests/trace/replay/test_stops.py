"""What a replay cannot undo, it does not do."""

import http.client
import http.server
import subprocess
import sys
import sysconfig
import threading

import pytest

from gradlint.trace.replay import known, run

from .replaying import codes, files, replay

SETUP = """
import io, os, shutil, subprocess, numpy as np, torch
model = torch.nn.Linear(2, 1)
optimizer, data = torch.optim.SGD(model.parameters()), torch.ones(2)
def step():
    model(data).backward(), optimizer.step(), optimizer.zero_grad()
"""
# An extension that no list can know: `write(path)` empties a file, and `same(x)` computes.
EXTENSION = """
#include <Python.h>
static PyObject *write_(PyObject *self, PyObject *path) {
    fclose(fopen(PyUnicode_AsUTF8(path), "w"));
    Py_RETURN_NONE;
}
static PyObject *same(PyObject *self, PyObject *x) { return Py_NewRef(x); }
static PyMethodDef methods[] = {{"write", write_, METH_O}, {"same", same, METH_O}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "homemade", 0, -1, methods};
PyMODINIT_FUNC PyInit_homemade(void) { return PyModule_Create(&module); }
"""


@pytest.fixture
def namespace():
    variables = {"__name__": "__main__"}
    exec(SETUP, variables)
    return variables


@pytest.mark.parametrize(
    ("cell", "says"),
    [
        ("open('notes.txt', 'r+')", "writing to"),
        ("io.FileIO('notes.txt', 'w')", "writing to"),
        ("np.memmap('notes.txt')", "writing to"),
        ("open('notes.txt', 'w').close(); open('notes.txt')", "whose write it has swallowed"),
        ("open('new.txt', 'w').close(); os.replace('new.txt', 'notes.txt')", "moving"),
        ("os.mkdir('a'); open('a/b', 'w').close(); os.replace('a/b', 'notes.txt')", "overwriting"),
        ("os.remove('notes.txt')", "deleting"),
        ("shutil.rmtree('.')", "deleting"),
        ("os.remove('notes.txt', dir_fd=os.open('.', os.O_RDONLY))", "descriptor"),
        ("os.truncate('notes.txt', 0)", "changing"),
        ("os.link('notes.txt', 'other')", "link"),
        ("subprocess.run(['rm', 'notes.txt'])", "shell command"),
        ("os.system('rm notes.txt')", "shell command"),
        ("import multiprocessing as m; m.Process(target=os.remove, args=['notes.txt']).start()", "process"),
        ("torch.save(model.state_dict(), 'notes.txt')", "checkpoint"),
        ("from safetensors.torch import save_file; save_file({'a': data}, 'notes.txt')", "checkpoint"),
        ("import transformers; transformers.GPT2Config().save_pretrained('.')", "checkpoint"),
        ("import tokenizers as t; t.Tokenizer(t.models.BPE()).save('notes.txt')", "data file"),
        ("import pandas; pandas.DataFrame({'a': [1]}).to_parquet('notes.txt')", "data file"),
        (
            "import pyarrow.feather as f, pyarrow as a; f.write_feather(a.table({'a': [1]}), 'notes.txt')",
            "data",
        ),
        ("import pyarrow as a; a.ipc.new_file('notes.txt', a.schema([]))", "data file"),
        ("import pyarrow.fs; pyarrow.fs.LocalFileSystem().delete_file('notes.txt')", "compiled code"),
        ("import pyarrow; pyarrow.OSFile('notes.txt', 'w')", "compiled code"),
        ("import ctypes; ctypes.CDLL(None).unlink(b'notes.txt')", "compiled code"),
        ("torch.jit.script(model).save('notes.txt')", "data file"),
        ("input()", "input"),
        ("while True:\n    try:\n        os.remove('notes.txt')\n    except:\n        continue", "deleting"),
        ("try:\n    os.system('ls')\nfinally:\n    os.remove('notes.txt')", "shell command"),
        ("for _ in range(99):\n    try:\n        step()\n    except:\n        continue", "4 optimizer steps"),
        ("while True: model(data).backward()", "8 backward passes"),
    ],
)
def test_it_stops_in_time(cell, says, namespace, tmp_path):
    (tmp_path / "notes.txt").write_text("hours of work")
    assert says in replay(cell, namespace).ending
    assert files(tmp_path) == {"notes.txt": b"hours of work"}


def test_a_stop_does_not_hide_the_error_before_it(namespace):
    cell = "try:\n    loss = model(data).exp()\n    loss.backward()\n    loss.backward()\n"
    outcome = replay(cell + "finally:\n    torch.save(model, 'last.pt')", namespace)
    assert (outcome.is_held_back, codes(outcome)) == (True, {"GL601"})


def test_it_stops_a_cell_that_never_steps(monkeypatch):
    monkeypatch.setattr(run, "MOST_IDLE_SECONDS", 1)
    assert "1 seconds with no optimizer step" in replay("import time; time.sleep(30)", {}).ending


def test_unknown_compiled_code_may_only_compute(namespace, tmp_path, monkeypatch):
    (tmp_path / "homemade.c").write_text(EXTENSION)
    (tmp_path / "notes.txt").write_text("hours of work")
    include, suffix = sysconfig.get_path("include"), sysconfig.get_config_var("EXT_SUFFIX")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", f"-I{include}", "homemade.c", f"-ohomemade{suffix}"], check=True
    )
    monkeypatch.syspath_prepend(tmp_path)
    cell = "import homemade; homemade.write('notes.txt')"
    exec("from homemade import same, write; tools = {'saver': [write]}", namespace)
    for use in (cell, "write('notes.txt')", "tools['saver'][0]('notes.txt')"):
        assert "before calling `homemade.write`" in replay(use, namespace).ending
    assert replay("same(data)", namespace).ending == "ran to its end"
    assert (tmp_path / "notes.txt").read_text() == "hours of work"
    assert sys.modules.pop("homemade").write is namespace["write"]


def test_no_request_is_sent():
    """Even a GET may do something, such as send a message to a phone."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            requests.append(self.path)
            self.send_response(204)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kept_open = http.client.HTTPConnection("127.0.0.1", server.server_port)
        kept_open.request("GET", "/before"), kept_open.getresponse().read()
        namespace = {"kept_open": kept_open, "port": server.server_port}
        cells = "import http.client; http.client.HTTPConnection('127.0.0.1', port)", "kept_open"
        endings = [replay(f"{cell}.request('GET', '/replayed')", namespace).ending for cell in cells]
        kept_open.request("GET", "/after"), kept_open.getresponse().read()
        kept_open.close(), server.shutdown()
    assert all(ending.startswith("was stopped before using") for ending in endings), endings
    assert requests == ["/before", "/after"]


def test_the_listed_calls_exist():
    """Of the packages that are installed. A name that a library has dropped would guard nothing."""
    tables = [known.LISTS[section] for section in ("stops", "stops-others", "stops-paths", "stops-modes")]
    names = [name for table in tables for listed in table.values() for name in listed]
    missing = []
    for name in [
        *names,
        *known.LISTS["restored"],
        *(each for each in known.LISTS["swallowed"] if "." in each),
    ]:
        parts = name.split(".")
        try:
            __import__(parts[0])
        except ImportError:
            continue
        for length in range(2, len(parts)):
            try:
                __import__(".".join(parts[:length]))
            except ImportError:
                break
        missing += [] if known.find(name) else [name]
    assert missing == []
