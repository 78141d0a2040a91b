"""Things that people keep in a notebook and use in a training cell. Sessions are generated from them."""

import sys
from typing import NamedTuple


class Piece(NamedTuple):
    setup: str  # an earlier cell
    use: str  # in each step of the training cell
    state: str = "None"  # an expression for what it holds, besides files
    first: str = ""  # at the top of the training cell
    end: str = ""  # closes it
    stops: bool = False  # whether the replay may stop before it, instead of confirming the fault


LOGS = {
    "open log": Piece(
        "log = open('log.txt', 'w')",
        "print(step, file=log, flush=True); os.fsync(log.fileno())",
        end="log.close()",
    ),
    "log in a tuple": Piece(
        "pair = ((open('pair.txt', 'a+'),), 1)",
        "pair[0][0].write('row'); pair[0][0].flush()",
        end="pair[0][0].close()",
    ),
    "bound write": Piece("raw = open('raw.bin', 'wb', 0); put = raw.write", "put(b'row')", end="raw.close()"),
    "partial print": Piece(
        "told = open('told.txt', 'w', 1); tell = functools.partial(print, file=told)",
        "tell(step)",
        end="told.close()",
    ),
    "appended log": Piece("", "with open('appended.txt', 'a') as f: f.write('row')"),
    "rewritten json": Piece("", "pathlib.Path('last.json').write_text(json.dumps(len(seen)))"),
    "new folder": Piece(
        "",
        "(folder / 'log').write_text('row')",
        first="folder = pathlib.Path('runs', str(len(seen))); folder.mkdir(parents=True)",
    ),
    "temporary file": Piece(
        "", "with tempfile.TemporaryDirectory(dir='.') as d: np.save(d + '/a', [1]); np.load(d + '/a.npy')"
    ),
    "csv": Piece(
        "import csv; sheet = open('rows.csv', 'w', 1); rows = csv.DictWriter(sheet, ['step'])",
        "rows.writerow({'step': step})",
        end="sheet.close()",
    ),
    "gzip": Piece(
        "import gzip; packed = gzip.GzipFile('log.gz', 'wb', mtime=0)",
        "packed.write(b'row')",
        end="packed.close()",
    ),
    "logging": Piece(
        "import logging; logger = logging.Logger('training')",
        "logger.warning('row')",
        "len(logger.handlers)",
        "logger.addHandler(logging.FileHandler('logging.txt'))",
        "[each.close() for each in logger.handlers]",
    ),
    "saved array": Piece("", "np.save('losses.npy', np.array(seen))"),
    "saved image": Piece(
        "from PIL import Image; picture = Image.new('L', (2, 2))",
        "picture.putpixel((0, 0), len(seen)); picture.save('a.png')",
        "picture.tobytes()",
    ),
    "progress bar": Piece("from tqdm import tqdm; bar = tqdm(file=io.StringIO())", "bar.update()", "bar.n"),
    "memory map": Piece(
        "mapped = np.memmap('map.bin', 'i8', 'w+', 8, (4, 3)); column = mapped[1:, 1]",
        "column += 1; mapped[0] += 2; mapped.flush()",
        "mapped.tolist()",
    ),
}
VARIABLES = {
    "class attribute": Piece(
        "class Counter:\n    calls, log = 0, []",
        "Counter.calls += 1; Counter.log.append(1); Counter.new = step + len(seen)",
        "Counter.calls, Counter.log, Counter.new",
    ),
    "closure": Piece(
        "def make():\n    n = 0\n    def tick():\n        nonlocal n\n        n += 1\n        return n\n"
        "    return tick\ntick = make()",
        "tick()",
        "tick()",
    ),
    "default argument": Piece(
        "def note(notes=[]):\n    notes.append(1)\n    note.count = len(notes)",
        "note()",
        "note.__defaults__, note.count",
    ),
    "slots": Piece(
        "@dataclasses.dataclass(slots=True)\nclass Best:\n    count: int = 0\nbest = Best()",
        "best.count += 1",
        "best.count",
    ),
    "data frame": Piece(
        "frame = pd.DataFrame({'a': [1.0], 'b': ['x'], 'c': [[]], 't': pd.to_datetime([0])})",
        "frame.loc[0, 'a'] += 1; frame.c[0].append(1); frame[f'd{len(seen)}'] = frame.b + 'y'",
        "frame.to_csv()",
    ),
    "growing frame": Piece(
        "history = pd.DataFrame(columns=['loss']); series = pd.Series([0])",
        "history.loc[len(history)] = loss.item(); series[0] += 1",
        "history.to_csv(), series.tolist()",
    ),
    "array views": Piece(
        "grid = np.zeros((4, 4), order='F')[::-2]; things = np.array([[], [1]], object)",
        "grid += 1; things[0].append(1); things[1] = len(seen)",
        "grid.base.tolist(), things.tolist()",
    ),
    "array under a tensor": Piece(
        "below = np.zeros(300_000); above = torch.from_numpy(below)",
        "below[0] += 1; above.mul_(2)",
        "below[:2].tolist()",
    ),
    "large tensor": Piece(
        "bank = torch.zeros(300_000, dtype=torch.long)",
        "bank[:2] += 1; bank ^= 4; bank //= 1",
        "bank[:3].tolist()",
    ),
    "written in a hook": Piece(
        "hooked = torch.zeros(300_000)\ndef hook(grad):\n    hooked[0].add_(1)\n"
        "head.weight.register_hook(hook)",
        "",
        "hooked[0].item()",
    ),
    "iterators": Piece(
        "numbers = enumerate(zip(itertools.count(), itertools.cycle('abc'), map(str, range(99))))",
        "next(numbers)",
        "next(numbers)",
        stops=sys.version_info >= (3, 14),
    ),
    "generator": Piece(
        "def forever(*rows):\n    while True:\n        yield from rows\n"
        "endless = enumerate(forever(*range(9)))",
        "next(endless)",
        "next(endless)",
    ),
    "generator that cleans up": Piece(
        "ends = []\ndef careful():\n    try:\n        yield from range(99)\n    finally:\n"
        "        ends.append(1)\nwatched = careful()",
        "next(watched)",
        "__import__('gc').collect() and None or ends",
    ),
    "HDF5 data": Piece(
        "import h5py\nwith h5py.File('data.h5', 'w') as f: f['x'] = [1]\nreader = h5py.File('data.h5')",
        "with h5py.File('data.h5', 'r') as f: f['x'][0] + reader['x'][0]",
        "reader['x'][0]",
        end="reader.close()",
    ),
    "Parquet data": Piece(
        "pd.DataFrame({'a': [1]}).to_parquet('data.parquet')", "pd.read_parquet('data.parquet').a.sum()"
    ),
    "ctypes class": Piece(
        "import ctypes\nclass Memory(ctypes.Structure):\n    _fields_ = [('free', ctypes.c_int)]", ""
    ),
    "buffers": Piece(
        "import array; text, octets, ints = io.StringIO(), bytearray(), array.array('i')",
        "text.write('a'); octets.append(1); ints.append(1)",
        "text.getvalue(), octets, ints",
    ),
    "containers": Piece(
        "queue, counts, kinds = collections.deque(maxlen=3), collections.Counter(), set()",
        "queue.append(len(seen)); counts[len(seen) % 3] += 1; kinds.add(len(seen))",
        "queue, counts, kinds",
    ),
    "generators of numbers": Piece(
        "rngs = np.random.default_rng(0), random.Random(0), torch.Generator(), np.random.RandomState(0)\n"
        "def draw():\n    return rngs[0].random(), rngs[1].random(), torch.rand(1, "
        "generator=rngs[2]).item(), rngs[3].rand()",
        "draw()",
        "draw()",
    ),
    "cache": Piece(
        "@functools.cache\ndef first(key):\n    return head.bias.item()",
        "first(len(seen) // 2 + 1)",
        "first.cache_info(), [first(n) for n in range(9)]",
    ),
    "read file": Piece(
        "pathlib.Path('lines').write_text('\\n'.join(map(str, range(99)))); lines = open('lines')",
        "lines.readline()",
        "lines.readline()",
        end="lines.close()",
    ),
    "data set": Piece(
        "class Rows(torch.utils.data.Dataset):\n    reads = 0\n    def __len__(self):\n        return 2\n"
        "    def __getitem__(self, n):\n        self.reads += 1\n        return n\n"
        "fed = DataLoader(Rows(), shuffle=True, generator=torch.Generator())",
        "list(fed)",
        "fed.dataset.reads, list(fed)",
    ),
    "results with a graph": Piece(
        "top, nothing = head(X).max(0), torch.empty(0)",
        "top.values.add_(1); nothing.resize_(len(seen))",
        "top.values.item(), nothing.shape",
    ),
    "loader's iterator": Piece(
        "batches = iter(DataLoader(range(99), shuffle=True))", "next(batches)", "next(batches).item()"
    ),
    "persistent workers": Piece(
        "class Noise(list):\n    def __getitem__(self, n):\n        return random.random()\n"
        "loader = DataLoader(Noise(range(2)), num_workers=1, persistent_workers=True)",
        "list(loader)",
        "[each.item() for each in loader]",
        end="loader._iterator._shutdown_workers()",
    ),
    "tokenizer": Piece(
        "import tokenizers; tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())",
        "tokenizer.add_tokens([f'word{len(seen)}'])",
        "tokenizer.get_vocab_size()",
    ),
    "scikit-learn": Piece(
        "from sklearn.preprocessing import StandardScaler; scaler = StandardScaler()",
        "scaler.partial_fit([[len(seen)]])",
        "scaler.mean_.tolist()",
    ),
    "summed loss": Piece(
        "total = head.bias.sum()",
        "total += head.bias.sum()",
        "total.item(), torch.autograd.grad(total, head.bias)[0].item()",
    ),
    "8-bit optimizer": Piece(
        "from torchao.optim import AdamW8bit; wide = nn.Linear(64, 64); small = AdamW8bit(wide.parameters())",
        "wide(torch.randn(64)).square().sum().backward(); small.step(); small.zero_grad()",
        "small.state[wide.weight]['exp_avg'].codes.tolist()",
    ),
    "TorchScript": Piece(
        "scripted = torch.jit.script(nn.BatchNorm1d(4))",
        "scripted.train()(X); scripted.train(len(seen) % 2 == 0)",
        "scripted.running_mean.tolist(), scripted.training",
    ),
}
STEPS_OUTSIDE = {
    "new HDF5 file": Piece("import h5py", "with h5py.File('all.h5', 'w') as store: store['losses'] = seen"),
    "open HDF5 file": Piece(
        "import h5py; opened = h5py.File('open.h5', 'w'); cells = opened.create_dataset('a', (1,), 'i')",
        "cells[0] += 1; opened.flush()",
        "cells[0]",
        end="opened.close()",
    ),
    "open database": Piece(
        "import sqlite3; db = sqlite3.connect('open.db')",
        "pd.DataFrame({'a': seen}).to_sql('t', db, if_exists='replace')",
        end="db.close()",
    ),
    "new connection": Piece(
        "from sqlite3 import connect",
        "with connect('new.db') as c: c.execute(f'create table t{len(seen)} (a)')",
    ),
    "thread pool": Piece(
        "from concurrent.futures import ThreadPoolExecutor; pool = ThreadPoolExecutor(1)",
        "pool.submit(pathlib.Path('pool.txt').write_text, str(len(seen))).result()",
        end="pool.shutdown()",
    ),
    "timer": Piece(
        "import threading",
        "timer = threading.Timer(0, pathlib.Path('timer.txt').write_text, [str(len(seen))]); "
        "timer.start(); timer.join()",
    ),
    "library's generator": Piece(
        "stream = iter(torch.utils.data.RandomSampler(range(99)))", "next(stream)", "next(stream)"
    ),
    "mmap": Piece(
        "import mmap; pathlib.Path('page').write_bytes(b'0'); "
        "page = mmap.mmap(os.open('page', os.O_RDWR), 1)",
        "page[0] += 1",
    ),
    "mapped tensor": Piece(
        "on_disk = torch.from_file('tensor.bin', shared=True, size=2)", "on_disk += 1", "on_disk.tolist()"
    ),
    "descriptor": Piece(
        "descriptor = os.open('descriptor.txt', os.O_WRONLY | os.O_CREAT)",
        "os.write(descriptor, b'row')",
        end="os.close(descriptor)",
    ),
    "shelf": Piece("import shelve", "with shelve.open('shelf') as shelf: shelf['n'] = len(seen)"),
    "Arrow": Piece("import pyarrow.csv", "pyarrow.csv.write_csv(pyarrow.table({'a': seen}), 'arrow.csv')"),
    "checkpoint": Piece("", "torch.save(len(seen), 'checkpoint.pt')"),
}
PIECES = {**LOGS, **VARIABLES, **{name: each._replace(stops=True) for name, each in STEPS_OUTSIDE.items()}}

SETUP = """
import collections, dataclasses, functools, io, itertools, json, os, pathlib, random, tempfile
import numpy as np, pandas as pd, torch
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0), random.seed(0), np.random.seed(0)
encoder, head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), nn.Linear(4, 1)
optimizer = torch.optim.AdamW([*encoder.parameters(), *head.parameters()])
X, seen = torch.randn(8, 4), []
"""


def training_cell(pieces):
    """Five steps with a cut in front of the head. Each piece is used before the backward pass."""
    lines = [piece.first for piece in pieces]
    lines += ["for step in range(5):", "    loss = head(encoder(X).detach()).square().mean()"]
    lines += ["    seen.append(loss.item())", *(f"    {piece.use}" for piece in pieces)]
    return "\n".join([*lines, "    optimizer.zero_grad()", "    loss.backward()", "    optimizer.step()"])
