"""Writing a file so that a failure or an interrupt leaves what was there."""

import os
import shutil
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """A link is followed, and the file keeps its permissions. Raises OSError."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".gradlint-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
