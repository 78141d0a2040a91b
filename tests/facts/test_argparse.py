"""argparse."""

import pytest
from facts.configured import check

PARSER = "import argparse, probe\nparser = argparse.ArgumentParser()\n"
OPTIONS = """
parser.add_argument("-m", "--model-name", default="bert")
parser.add_argument("--rate", type=float, default="1e-3")
parser.add_argument("--freeze", action="store_true")
parser.add_argument("--no-freeze", dest="freeze", action="store_false")
parser.add_argument("--amp", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--half", action="store_const", const="fp16")
parser.add_argument("--targets", nargs="*", default=["q", "v"])
parser.add_argument("--size", nargs=2, type=int)
parser.add_argument("--resume", nargs="?", const="last")
parser.add_argument("--tied", type=bool, default=False)
parser.add_argument("--bias", type=lambda word: word.lower() == "true", default="True")
a = parser.parse_args()
probe.show(a.model_name, a.rate, a.freeze, a.amp, a.half, a.targets, a.size, a.resume, a.tied, a.bias)
"""


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "-m gpt2 --rate=-0.5 --freeze --no-amp --half --tied False --bias FALSE",
        "--freeze --no-freeze --targets --size 3 -4 --resume",
        "--model-name a --model-name b --targets k o --resume here --amp",
    ],
)
def test_add_option(arguments, tmp_path, monkeypatch):
    check(tmp_path, monkeypatch, PARSER + OPTIONS, arguments)


@pytest.mark.parametrize("arguments", ["--model gpt2", "-mgpt2", "-m 'two words'"])
def test_add_option__that_is_left_open(arguments, tmp_path, monkeypatch):
    check(tmp_path, monkeypatch, PARSER + OPTIONS, arguments, left_open=1)


def test_parser(tmp_path, monkeypatch):
    program = """parser.add_argument("--depth", type=int, default=2)
a = argparse.ArgumentParser(parents=[parser], add_help=False).parse_args()
probe.show(a.depth, argparse.ArgumentParser(argument_default=1).parse_known_args()[0])"""
    check(tmp_path, monkeypatch, PARSER + program, "--depth 4", left_open=1)


def test_groups(tmp_path, monkeypatch):
    program = """parser.add_argument_group("a").add_argument("--one")
parser.add_mutually_exclusive_group().add_argument("--two", default="2")
probe.show(parser.parse_args().one, parser.parse_args().two)"""
    check(tmp_path, monkeypatch, PARSER + program, "--one 1")


def test_subcommands(tmp_path, monkeypatch):
    program = """parser.add_argument("--mode", default="a")
parser.add_subparsers().add_parser("fit").set_defaults(mode="b")
probe.show(parser.parse_args().mode)"""
    check(tmp_path, monkeypatch, PARSER + program, "fit", left_open=1)


def test_set_defaults(tmp_path, monkeypatch):
    program = """parser.add_argument("--one", default="a")
parser.set_defaults(one="b", two="b", three="b", four=True)
parser.add_argument("--two")
parser.add_argument("--three", default="c")
a = parser.parse_args()
probe.show(a.one, a.two, a.three, a.four)"""
    check(tmp_path, monkeypatch, PARSER + program)


def test_parse(tmp_path, monkeypatch):
    program = """parser.add_argument("data")
parser.add_argument("--depth", type=int, default=2)
a, _ = parser.parse_known_args()
probe.show(a.data, a.depth, parser.parse_args(["x", "--depth", "3"]).depth, parser.parse_args(["x"]).depth)"""
    check(tmp_path, monkeypatch, PARSER + program, "--depth 5 cifar", left_open=1)
