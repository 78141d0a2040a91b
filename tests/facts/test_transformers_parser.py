"""`HfArgumentParser`."""

import pytest
from facts.configured import DATACLASS, check

PARSER = DATACLASS + "from transformers import HfArgumentParser\nparser = HfArgumentParser([Options])\n"
SHOW = "\nprobe.show(a.model_name, a.rank, a.tied, a.frozen, a.amp, a.targets, a.mode)"


@pytest.mark.parametrize(
    "arguments",
    [
        "--model_name a",
        "--model-name=a --rank 4 --no_tied --frozen --amp no --targets k --mode lora",
        "--model_name True --tied false --frozen 1 --targets k o",
    ],
)
def test_argument_parser(arguments, tmp_path, monkeypatch):
    check(tmp_path, monkeypatch, PARSER + "(a,) = parser.parse_args_into_dataclasses()" + SHOW, arguments)


@pytest.mark.parametrize("kind", ["json", "yaml"])
def test_parse_file(kind, tmp_path, monkeypatch):
    files = {f"a.{kind}": '{"model_name": "a", "frozen": true, "targets": ["k"]}'}
    check(tmp_path, monkeypatch, PARSER + f'(a,) = parser.parse_{kind}_file("a.{kind}")' + SHOW, files=files)
