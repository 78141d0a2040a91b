"""Writing a file so that a failure or an interrupt leaves what was there."""

import os
import shutil
from pathlib import Path


def write_atomically(path: Path, content: bytes, is_precious: bool = True) -> None:
    """Raises OSError. A precious file is reached through links, keeps its mode and outlasts a power cut."""
    target = Path(os.path.realpath(path)) if is_precious else path
    draft = target.with_name(f".gradlint-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            if is_precious:
                file.flush()
                os.fsync(file.fileno())
        if is_precious and target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
