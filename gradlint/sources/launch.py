"""Which scripts are launched under DeepSpeed, and at which ZeRO stage."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import hjson  # as DeepSpeed does, which allows comments and trailing commas
import yaml

from gradlint.core.events import Step
from gradlint.core.finding import Span
from gradlint.sources import shell
from gradlint.sources.discovery import CONFIG_SUFFIXES, is_shell
from gradlint.sources.documents import Chunk, Unreadable
from gradlint.sources.pins import Pins
from gradlint.sources.project import Project

LAUNCHERS = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate|gradlint|srun|\0")


@dataclass(frozen=True)
class Zero:
    """DeepSpeed is on."""

    stage: int | None  # None where the configuration cannot be read
    why: tuple[Step, ...]
    init: bool = True  # whether, at stage 3, `from_pretrained` is asked to partition as it loads
    via: str = "code"  # or the launch's "accelerate", "--deepspeed", or "argument" of the script's own
    is_chosen: bool = False  # the stage is one of the program's settings, so it may be any


class Launches:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.by_script: dict[Path, list[Zero | None]] = {}  # None is a launch without DeepSpeed
        self.by_file: dict[Path, set[Path]] = {}  # launch script or config -> the scripts it bears on
        self.pins = Pins(project)
        self.unreadable: dict[Path, str] = {}
        for path in filter(is_shell, project.files):
            self._read(path, None, self._text(path))

    def read_cell(self, chunk: Chunk, path: Path) -> None:
        """Take in the `!` commands of a notebook cell, or a whole `%%bash` cell."""
        self.pins.read_cell(path, chunk.cell, chunk.text)
        if re.match(r"\s*%%(bash|sh)\b", chunk.text):
            self._read(path, chunk.cell, chunk.text)
        elif "!" in chunk.text:
            escapes = r"^[ \t]*!((?:.*\\\n)*.*)|^.*"
            self._read(path, chunk.cell, re.sub(escapes, r"\1", chunk.text, flags=re.MULTILINE))

    def config(self, name: str, mentioned_in: Path, folder: str = "") -> tuple[dict[str, Any], Zero] | None:
        """The content and meaning of a DeepSpeed JSON or accelerate YAML file, if it is one."""
        path = self._find(name, mentioned_in, folder) if name.endswith(CONFIG_SUFFIXES) else None
        if path is None:
            return None
        text = self._text(path)
        if not re.search("zero_optimization|deepspeed_config|micro_batch_size_per_gpu", text):
            return None
        try:
            content = hjson.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
        except (ValueError, yaml.YAMLError) as error:
            self.unreadable[path] = " ".join(str(error).split())
            return None
        zero = self._meaning(content, path, text) if isinstance(content, dict) else None
        return (content, zero) if zero else None

    def of_command(self, words: Sequence[str], file: Path, folder: str = "") -> Zero | None:
        """What a command line says about DeepSpeed."""
        words = [part for word in words for part in (word.split("=", 1) if word[:2] == "--" else [word])]
        options = dict(zip((word.replace("-", "_") for word in words), words[1:], strict=False))
        zero = None
        for option, value in options.items():
            if found := self.config(value, file, folder):
                via = {"__deepspeed": "--deepspeed", "__deepspeed_config_file": "accelerate"}.get(option)
                zero = replace(found[1], via=via or found[1].via)
        if zero is None and "--use_deepspeed" in words:
            zero = Zero(2, (), via="accelerate")
        if zero is None and options.get("__deepspeed", "-")[:1] != "-":
            zero = Zero(None, (), via="--deepspeed")
        if zero and zero.via == "accelerate":
            if (stage := options.get("__zero_stage", "")).isdecimal():
                zero = replace(zero, stage=int(stage), why=())
            if flag := options.get("__zero3_init_flag"):
                zero = replace(zero, init=flag.lower() == "true")
        return zero

    def _meaning(self, content: dict[str, Any], path: Path, text: str) -> Zero | None:
        if "distributed_type" not in content:
            section = content.get("zero_optimization")
            stage = section.get("stage", 0) if isinstance(section, dict) else 0
            return _zero(stage, path, text, r"\bstage\b", via="argument")
        section = content.get("deepspeed_config")
        if content["distributed_type"] != "DEEPSPEED" or not isinstance(section, dict):
            return None
        zero = _zero(section.get("zero_stage", 2), path, text, r"\bzero_stage\b", via="accelerate")
        if isinstance(inner := section.get("deepspeed_config_file"), str):
            found = self.config(inner, path) if inner.endswith(".json") else None
            stage, why = (found[1].stage, found[1].why) if found else (None, ())
            zero = replace(zero, stage=stage, why=(*why, Step(zero.why[0].site, "DeepSpeed is chosen here")))
        return replace(zero, init=bool(section.get("zero3_init_flag", True)))

    def _read(self, path: Path, cell: int | None, text: str) -> None:
        lines = text.splitlines()
        for command in shell.commands(text, makefile=path.name == "Makefile"):
            script = next(self._scripts(command, path), None)
            if script is None:
                continue
            zero = self.of_command(command.words, path, command.folder)
            if zero and zero.stage is None and not zero.why:
                self.unreadable.setdefault(
                    path, f"the DeepSpeed configuration for {script.name} was not found"
                )
            if zero:
                here = Span.of_line(str(path), cell, command.row, lines[command.row - 1])
                zero = replace(zero, why=(Step(here, "launched under DeepSpeed here"), *zero.why))
            self.by_script.setdefault(script, []).append(zero)
            for file in {path, *(Path(step.site.span().filename) for step in (zero.why if zero else ()))}:
                self.by_file.setdefault(file, set()).add(script)

    def _scripts(self, command: shell.Command, path: Path) -> Iterator[Path]:
        launched = False
        for before, word in zip(("", *command.words), command.words, strict=False):
            is_module = before in ("-m", "--module")
            name = f"{word.replace('.', '/')}.py" if is_module else word
            if launched and name.endswith(".py") and (found := self._find(name, path, command.folder)):
                yield found
            launched = launched or bool(LAUNCHERS.fullmatch(os.path.basename(word.lstrip("@"))))

    def _find(self, name: str, mentioned_in: Path, folder: str) -> Path | None:
        """A path that starts with something unknown, such as `$ROOT/`, is sought by the rest."""
        if shell.UNKNOWN in name:
            name, folder = name.rpartition(shell.UNKNOWN)[2].partition("/")[2], ""
        return self.project.find_file(name, mentioned_in, folder)

    def _text(self, path: Path) -> str:
        try:
            return self.project.read(path).decode("utf-8-sig", errors="replace")
        except Unreadable as error:
            self.unreadable[path] = str(error)
            return ""


def _zero(stage: object, path: Path, text: str, key: str, via: str) -> Zero:
    lines = text.splitlines()
    row = next((n for n, line in enumerate(lines, 1) if re.search(key, line.partition("#")[0])), 1)
    number = next((n for n in range(4) if stage in (n, str(n))), None)
    says = "the ZeRO stage is left open here" if number is None else f"ZeRO stage {number}"
    return Zero(number, (Step(Span.of_line(str(path), None, row, lines[row - 1]), says),), via=via)
