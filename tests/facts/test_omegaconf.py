"""OmegaConf."""

from functools import partial

import pytest
from facts.configured import check

FILES = {"a.yaml": "size: 1\nnet: {width: '${size}', rate: 1e-2, name: 'n${.width}'}", "b.yaml": "size: 2"}


@pytest.fixture
def agree(tmp_path, monkeypatch):
    def run(program, *arguments, **options):
        start = 'from omegaconf import OmegaConf\nimport probe\na = OmegaConf.load("a.yaml")\n'
        check(tmp_path, monkeypatch, start + program, *arguments, **options)

    return partial(run, files=FILES)


def test_load(agree):
    agree("probe.show(a.net.width, a.net.rate, a.net.name)")


def test_command_line(agree):
    agree(
        "given = OmegaConf.from_cli()\nprobe.show(given.net.tied, given.parts)", "net.tied=true parts=[a,b]"
    )


def test_merge(agree):
    agree('both = OmegaConf.merge(a, OmegaConf.load("b.yaml"))\nprobe.show(both.net.name, a.net.name)')


@pytest.mark.parametrize("edit", ['update(a, "size", 5)', 'unsafe_merge(a, {"size": 5})'])
def test_edit(agree, edit):
    program = f"import argparse; argparse.ArgumentParser().parse_args()\nOmegaConf.{edit}\n"
    agree(f"{program}assert a.size == 5\nprobe.show(a.size)", left_open=1)


def test_conversions(agree):
    agree('probe.show(OmegaConf.to_container(a)["size"], OmegaConf.to_object(a.net)["width"])')
