"""pygls on standard input and output.

Its own `start_io` goes to a thread and back three times for each message, which slows the answer to an edit.
"""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from contextlib import suppress

from pygls.io_ import StdoutWriter, run_async
from pygls.lsp.server import LanguageServer

CHUNK = 1 << 16


async def converse(server: LanguageServer) -> None:
    """Until the input ends. An `exit` message raises `SystemExit`."""
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()

    def read() -> None:
        with suppress(RuntimeError):  # the loop has ended
            while data := os.read(sys.stdin.fileno(), CHUNK):
                loop.call_soon_threadsafe(reader.feed_data, data)
            loop.call_soon_threadsafe(reader.feed_eof)

    threading.Thread(target=read, daemon=True).start()
    server.protocol.set_writer(StdoutWriter(sys.stdout.buffer))
    with suppress(asyncio.IncompleteReadError):
        await run_async(threading.Event(), reader, server.protocol, error_handler=server.report_server_error)
