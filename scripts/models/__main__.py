"""python -m scripts.models LIBRARY...: writes the folder of each library's installed release."""

import argparse
import gc
import logging
import os
from importlib import import_module

from gradlint.core.models import TABLE
from scripts.models import table
from scripts.models.library import Library

LIBRARIES = {
    "transformers": ("hugging_face", "Transformers"),
    "diffusers": ("diffusion", "Diffusers"),
    "torchvision": ("vision", "Torchvision"),
    "timm": ("vision", "Timm"),
    "open_clip": ("vision", "OpenClip"),
}


def library_named(name: str) -> Library:
    module, cls = LIBRARIES[name]
    library: Library = getattr(import_module(f"scripts.models.{module}"), cls)()
    return library


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.models", description=__doc__)
    parser.add_argument("libraries", nargs="+", choices=LIBRARIES)
    names = parser.parse_args().libraries
    os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a checkpoint
    gc.set_threshold(100_000)  # or it keeps going through all that is imported
    logging.disable(logging.WARNING)
    for library in [library_named(name) for name in names]:
        table.write(library, TABLE / f"{library.name}-{library.release}")


if __name__ == "__main__":
    main()
