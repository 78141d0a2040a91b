import os
import sys

from gradlint.cli import main

if sys.path[0] == os.getcwd():  # as `python -m` has it; the project's `yaml.py` would be taken for a library
    sys.path[0] = os.devnull
main()
