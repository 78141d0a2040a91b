"""Hydra."""

import hydra
import pytest
from facts.configured import check
from omegaconf import OmegaConf
from support import write

from gradlint.core.settings import Settings
from gradlint.sources.config_files import ConfigFiles
from gradlint.sources.hydra import Composition
from gradlint.sources.launch import Launches
from gradlint.sources.plain import OPEN
from gradlint.sources.project import Project

TREE = {
    "config.yaml": """
        defaults:
          - common
          - _self_
          - model: small
          - model@teacher: large
          - callbacks: [stop, save]
          - optional local: default
          - experiment: null
          - override hydra/job_logging: disabled
        width: 8
        rate: 1e-3
        name: run-${model.depth}-${width}
        model: {depth: 0, extra: true}
    """,
    "common.yaml": "width: 4\nseed: 1\nsizes: [1, '${width}']",
    "model/base.yaml": "depth: 1\nwidth: ${width}\ntwice: ${.depth}\nhead: {rate: '${...rate}'}",
    "model/small.yaml": "defaults: [base, {norm: batch}]\ndepth: 2",
    "model/large.yaml": "defaults: [_self_, base, {/optim@inner: sgd}, {norm@_here_: layer}]\ndepth: 9",
    "model/norm/batch.yaml": "kind: batch",
    "model/norm/layer.yaml": "kind: layer",
    "optim/sgd.yaml": "momentum: 0.9",
    "optim/adam.yaml": "\n# @package training.optimizer\nbetas: [0.9, 0.99]",
    "callbacks/stop.yaml": "stop: {patience: 3}",
    "callbacks/save.yaml": "save: ${model.head}",
    "experiment/big.yaml": "# @package _global_\ndefaults:\n  - override /model: large\nwidth: 64",
}
MAIN = """import hydra, probe
@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(cfg):
    {}
main()"""
QUIET = "defaults: [_self_, {override hydra/job_logging: none}, {override hydra/hydra_logging: none}]\n"
PARTS = """class Box:
    def __init__(self, first=None, *, size=1, inner=None):
        self.first, self.size, self.inner = first, size, inner"""


def composed(folder, overrides):
    files = ConfigFiles(Launches(Project(Settings(folder))))
    return Composition(files, folder).of("config", tuple(overrides))


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "model=large width=3",
        "experiment=big",
        "experiment=big model=small model/norm=layer",
        "model@teacher=small +optim=adam +optim@second=sgd",
        "~model/norm ++model.head.size=[1,2] +flags={a:true,b:null} seed=null name=yes",
        "callbacks=[save] rate=5e-1 +text='a,b'",
    ],
)
def test_main__composes_as_hydra_does(overrides, tmp_path):
    write(tmp_path, TREE)
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        real = OmegaConf.to_container(hydra.compose("config", overrides.split()), resolve=True)
    assert composed(tmp_path, overrides.split()) == real


@pytest.mark.parametrize("value", ["1,2", "range(3)", "${oc.env:HOME}", "???", "${seed}", "[1", "\0"])
def test_main__leaves_open_what_has_no_one_value(value, tmp_path):
    write(tmp_path, TREE)
    assert composed(tmp_path, [f"seed={value}"])["seed"] is OPEN


@pytest.mark.parametrize(
    "text",
    [
        "defaults: [config, config, config]",
        "defaults: [3, [a], {a: {b: c}}, {}, null, {'@': '..'}]",
        "a: &a [*a, *a]",
        "a0: 1\n" + "".join(f"a{n + 1}: ['${{a{n}}}', '${{a{n}}}']\n" for n in range(60)),
        "- a list",
    ],
    ids=range(5),
)
def test_main__stands_an_odd_file(text, tmp_path):
    write(tmp_path, {"config.yaml": text})
    assert len(repr(composed(tmp_path, ["a.0=1"]))) < 1_000_000


def test_main(tmp_path, monkeypatch):
    files = {"conf/config.yaml": QUIET + "a: 1", "conf/other.yaml": QUIET + "a: 2\nb: {c: x}"}
    program = MAIN.format('probe.show(cfg.a, cfg["b"].c, cfg.b.get("c"))')
    check(tmp_path, monkeypatch, program, "--config-name=other b.c=y", files)


def test_instantiate(tmp_path, monkeypatch):
    config = """
box: {_target_: parts.Box, _args_: [a], inner: [{_target_: parts.Box, size: 2}]}
maker: {_target_: parts.Box, _partial_: true, size: 3}
flat: {_target_: parts.Box, _recursive_: false, inner: {_target_: parts.Box}}
"""
    body = """box, maker = hydra.utils.instantiate(cfg.box, size=5), hydra.utils.call(cfg.maker)
    probe.show(box.first, box.size, box.inner[0].size, box.inner[0].inner, maker("b").first, maker().size)
    probe.show(hydra.utils.instantiate(cfg.flat).inner._target_)"""
    check(
        tmp_path,
        monkeypatch,
        MAIN.format(body),
        files={"conf/config.yaml": QUIET + config, "parts.py": PARTS},
    )


def test_locate(tmp_path, monkeypatch):
    program = """from hydra.utils import get_class, get_method
import argparse, probe
argparse.ArgumentParser().parse_args()
probe.show(get_class("parts.Box")("a").first, get_method("parts.Box")().size)"""
    check(
        tmp_path,
        monkeypatch,
        program,
        files={"parts.py": PARTS},
    )
