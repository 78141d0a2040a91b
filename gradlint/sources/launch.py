"""How each script is launched: with which arguments, and whether under DeepSpeed, at which ZeRO stage."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from gradlint.core.catalog import rule
from gradlint.core.events import Step
from gradlint.core.finding import Finding, Related, Span
from gradlint.sources import configs, reading, shell
from gradlint.sources.discovery import CONFIG_SUFFIXES, is_shell
from gradlint.sources.documents import Chunk
from gradlint.sources.pins import Pins
from gradlint.sources.project import Project
from gradlint.sources.reading import Unreadable

LAUNCHERS = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate|gradlint|srun|\0")
CONFIG_OPTION = re.compile(r"__(?:deepspeed|ds_config)")
CONFIG_WORDS = re.compile("zero_optimization|deepspeed_config|micro_batch_size_per_gpu")
ACCELERATE_KEY = re.compile(r"^distributed_type\s*:", re.MULTILINE)
YAML_SUFFIXES = (".yaml", ".yml")
DEFAULT_CONFIG = "default_config.yaml"
CHOOSES_A_BACKEND = re.compile(r"--(?:config.file|cpu$|tpu$|multi.gpu|use.(?:fsdp|megatron))")
GUESSED = "launched here, perhaps with the project's configuration as accelerate's default"
MOST_LAUNCHES = 100  # of one script; the rest count as one that may pass anything


@dataclass(frozen=True)
class Zero:
    """The ZeRO settings of a program that runs under DeepSpeed."""

    stage: int | None  # None where the configuration cannot be read
    why: tuple[Step, ...]
    init: bool = True  # whether, at stage 3, `from_pretrained` is asked to partition as it loads
    via: str = "code"  # or the launch's "accelerate", "--deepspeed", or "argument" of the script's own
    is_chosen: bool = False  # the stage is one of the program's settings, so it may be any
    is_setting: bool = False  # it comes from gradlint's own `zero-stage`
    is_guess: bool = False  # the launch names no configuration, and this one lies in the project


@dataclass(frozen=True)
class Launch:
    """One command that starts a script."""

    arguments: tuple[str, ...]  # those after the script's name
    span: Span  # with no line for the command that gradlint itself runs
    file: Path  # that holds the command
    folder: str  # where it runs, from where that file is started
    zero: Zero | None


Config = tuple[dict[str, Any], Zero]


class Launches:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.by_script: dict[Path, list[Zero | None]] = {}  # None is a launch without DeepSpeed
        self.commands: dict[Path, list[Launch]] = {}  # by script
        self._guesses: dict[Path, Zero] = {}  # by script
        self.by_file: dict[Path, set[Path]] = {}  # launch script or config -> the scripts it bears on
        self.pins = Pins(project)
        self.notes: dict[Path, Finding] = {}  # at most one GL004 for a file
        self._configs: dict[tuple[Path, bool], Config | None] = {}
        self._launch: Span | None = None  # the command that is being read
        for path in filter(is_shell, project.files):
            self._read_script(path)

    def of_script(self, script: Path) -> list[Zero | None]:
        """The ways in which it is launched. The `zero-stage` setting takes the place of those in files."""
        settings = self.project.settings
        for pattern, stage in reversed(settings.zero_stage):
            if pattern.covers(script):
                place = settings.places.get("zero-stage")
                why = (Step(place, f"ZeRO stage {stage} is set here"),) if place else ()
                via = "accelerate" if stage else "argument"  # 0 turns nothing on that the code does not
                return [None if stage is None else Zero(stage, why, via=via, is_setting=True)]
        zeros = self.by_script.get(script, [None])
        return zeros if any(zeros) or script not in self._guesses else [*zeros, self._guesses[script]]

    def commands_of(self, script: Path) -> list[Launch]:
        """Those that differ. The `zero-stage` setting holds for all of them."""
        zeros, distinct = self.of_script(script), dict[object, Launch]()
        for each in self.commands.get(script, ()):
            launch = each if each.zero in zeros else replace(each, zero=zeros[0])
            if len(distinct) >= MOST_LAUNCHES:
                launch = replace(launch, arguments=(shell.ANY_WORDS,), folder="")
            distinct.setdefault((launch.arguments, launch.folder, kind_of(launch.zero)), launch)
        return list(distinct.values())

    def run_as(self, script: Path, arguments: Sequence[str]) -> None:
        """It is about to run with these arguments, which take the place of the project's launches."""
        here = Path.cwd() / script.name
        if zero := self.of_command(arguments, here):
            self.by_script[script] = [zero]
        nowhere = Span(str(script))
        self.commands[script] = [
            Launch(tuple(arguments), nowhere, here, "", each) for each in self.of_script(script)
        ]

    def read_chunks(self, path: Path, chunks: Sequence[Chunk]) -> list[Path]:
        """Take in a file's commands and `%%writefile` cells. Gives the file that each chunk is a part of."""
        folder = ""
        homes = []
        for chunk in chunks:
            homes.append(self.project.written.add(path, chunk, folder) if chunk.writes else path)
            if chunk.cell:
                self.pins.read_cell(path, chunk.cell, chunk.text)
            for escape in chunk.escapes:
                if escape.is_cd:
                    folder = self._after_cd(path, folder, escape.text)
                else:
                    self._read(path, chunk, escape.text, escape.row - 1, folder)
        for home in homes:
            if home != path and is_shell(home):
                self._read_script(home)
        return homes

    def config(
        self, name: str, mentioned_in: Path, folder: str = "", is_meant: bool = False
    ) -> Config | None:
        """The content and meaning of a DeepSpeed JSON or accelerate YAML file, if it is one.

        One that `is_meant` to be may have any suffix, and gets a note if it cannot be read. Any other may
        be data.
        """
        is_a_name = name.lower().endswith(CONFIG_SUFFIXES) or (is_meant and not name.endswith(".py"))
        path = self.find(name, mentioned_in, folder) if is_a_name else None
        if path is None:
            return None
        if (key := (path, is_meant)) not in self._configs:
            self._configs[key] = None  # it may name itself
            self._configs[key] = self._load(path, is_meant)
        return self._configs[key]

    def of_command(self, words: Sequence[str], file: Path, folder: str = "") -> Zero | None:
        """What a command line says about DeepSpeed."""
        words = [part for word in words for part in (word.split("=", 1) if word[:2] == "--" else [word])]
        options = dict(zip((word.replace("-", "_") for word in words), words[1:], strict=False))
        zero = None
        for option, value in options.items():
            is_meant = bool(CONFIG_OPTION.match(option)) or (
                option == "__config_file" and "launch" in options
            )
            if found := self.config(value, file, folder, is_meant):
                via = {"__deepspeed": "--deepspeed", "__deepspeed_config_file": "accelerate"}.get(option)
                zero = replace(found[1], via=via or found[1].via)
        if zero is None and "--use_deepspeed" in words:
            zero = Zero(None if "__deepspeed_config_file" in options else 2, (), via="accelerate")
        if zero is None and options.get("__deepspeed", "-")[:1] != "-":
            zero = Zero(None, (), via="--deepspeed")
        if zero and zero.via == "accelerate":
            if stage := options.get("__zero_stage"):
                zero = replace(zero, stage=_stage(stage), why=())
            if flag := options.get("__zero3_init_flag"):
                zero = replace(zero, init=flag.lower() == "true")
        return zero

    def _default(self, installed: str | None, file: Path, folder: str) -> Zero | None:
        """What `accelerate launch` reads if it is given no file. That lies in the user's home folder."""
        if installed:
            found = self.config(installed, file, folder)
            return found and found[1]
        usual = [each for each in self._accelerate_configs if each.name == DEFAULT_CONFIG]
        candidates = usual or self._accelerate_configs
        found = self.config(str(candidates[0]), file) if len(candidates) == 1 else None
        return found and replace(found[1], is_guess=True)

    @cached_property
    def _accelerate_configs(self) -> list[Path]:
        found = []
        for path in self.project.files:
            with suppress(Unreadable):
                if path.suffix in YAML_SUFFIXES and ACCELERATE_KEY.search(self.text(path)[1]):
                    found.append(path)
        return found

    def _load(self, path: Path, is_meant: bool) -> Config | None:
        try:
            chunk, text = self.text(path)
            is_config = bool(CONFIG_WORDS.search(text))
            is_meant = is_meant or is_config
            content = configs.parse(text, path.suffix.lower() not in YAML_SUFFIXES) if is_meant else None
        except Unreadable as cause:
            if is_meant:
                self._note(path, str(cause))
            return None
        zero = self._meaning(content, path, chunk) if is_config and isinstance(content, dict) else None
        return (content, zero) if zero and content else None

    def _meaning(self, content: dict[str, Any], path: Path, chunk: Chunk) -> Zero | None:
        if "distributed_type" not in content:
            section = content.get("zero_optimization")
            stage = section.get("stage", 0) if isinstance(section, dict) else 0
            return _zero(stage, chunk, r"\bstage\b", via="argument")
        section = content.get("deepspeed_config")
        if content["distributed_type"] != "DEEPSPEED" or not isinstance(section, dict):
            return None
        zero = _zero(section.get("zero_stage", 2), chunk, r"\bzero_stage\b", via="accelerate")
        if isinstance(inner := section.get("deepspeed_config_file"), str):
            is_followed = path.suffix.lower() in YAML_SUFFIXES and not inner.endswith(YAML_SUFFIXES)
            found = self.config(inner, path, is_meant=True) if is_followed else None
            stage, why = (found[1].stage, found[1].why) if found else (None, ())
            zero = replace(zero, stage=stage, why=(*why, Step(zero.why[0].site, "DeepSpeed is chosen here")))
        return replace(zero, init=bool(section.get("zero3_init_flag", True)))

    def _read_script(self, path: Path) -> None:
        try:
            self._read(path, *self.text(path))
        except Unreadable as cause:
            self._note(path, str(cause))

    def _read(self, path: Path, chunk: Chunk, text: str, above: int = 0, folder: str = "") -> None:
        """`text` is the shell's part of the chunk, and has `above` rows above it."""
        installed = None  # as accelerate's default, by an earlier command
        for command in shell.commands(text, path.name == "Makefile", folder):
            installed = _installed_config(command.words) or installed
            script, position = next(self._scripts(command, path), (None, 0))
            if script is None:
                continue
            here = self._launch = chunk.span_of(above + command.row)
            zero = self.of_command(command.words, path, command.folder)
            if zero is None and _takes_the_default(command.words[:position]):
                zero = self._default(installed, path, command.folder)
            self._launch = None
            is_open = zero and zero.stage is None and not (zero.why or self.project.settings.zero_stage)
            if is_open and not self._is_noted(command, path):
                cause = f"the DeepSpeed configuration for {script.name} was not found, or names no stage"
                self._note(path, cause, here)
            files = {path}
            if zero:
                says = GUESSED if zero.is_guess else "launched under DeepSpeed here"
                zero = replace(zero, why=(Step(here, says), *zero.why))
                files.update(Path(step.site.span().filename) for step in zero.why)
            if zero and zero.is_guess:
                self._guesses.setdefault(script, zero)
                zero = None
            self.by_script.setdefault(script, []).append(zero)
            self.commands.setdefault(script, []).extend(
                Launch(each, here, path, command.folder, zero) for each in _arguments(command, position)
            )
            for file in files:
                self.by_file.setdefault(file, set()).add(script)

    def _scripts(self, command: shell.Command, path: Path) -> Iterator[tuple[Path, int]]:
        """Each with its position among the words."""
        launched = False
        for position, (before, word) in enumerate(pairwise(("", *command.words))):
            for name in _files_of_module(word) if before in ("-m", "--module") else [word]:
                if launched and name.endswith(".py") and (found := self.find(name, path, command.folder)):
                    yield found, position
            launched = launched or bool(LAUNCHERS.fullmatch(os.path.basename(word.lstrip("@"))))

    def _after_cd(self, path: Path, folder: str, arguments: str) -> str:
        """A folder that is not here, such as a clone's, is most often the notebook's own."""
        wanted = os.path.normpath(os.path.join(folder, arguments.strip(" '\"")))
        if os.path.isabs(wanted):
            return ""
        return wanted if self.project.disk.is_folder(path.parent / wanted) else folder

    def find(self, name: str, mentioned_in: Path, folder: str) -> Path | None:
        """A path that starts with something unknown, such as `$ROOT/`, is sought by the rest."""
        if shell.UNKNOWN in name:
            name, folder = name.rpartition(shell.UNKNOWN)[2].partition("/")[2], ""
        return self.project.find_file(name, mentioned_in, folder)

    def text(self, path: Path) -> tuple[Chunk, str]:
        """A launch script or configuration, and the chunk that places its rows."""
        if (chunk := self.project.written.chunks.get(path)) and chunk.writes:
            reading.check(path, chunk.writes.content.encode(errors="replace"))
            return chunk, chunk.writes.content
        data = self.project.disk.read(path)
        reading.check(path, data)
        # As `json.loads` does. Only ASCII bears on the stage, so a stray byte in a comment does no harm.
        text = reading.with_newlines(data.decode(json.detect_encoding(data), errors="replace"))
        return Chunk(str(path), None, text, ""), text

    def _is_noted(self, command: shell.Command, path: Path) -> bool:
        """Whether the command names a configuration that has a note of its own."""
        names = (word.rpartition("=")[2] for word in command.words if word.endswith(CONFIG_SUFFIXES))
        return any(self.find(name, path, command.folder) in self.notes for name in names)

    def _note(self, path: Path, cause: str, span: Span | None = None) -> None:
        related = [Related(self._launch, "launched with it here")] if self._launch else []
        span = span or self.project.written.span_of(path)
        self.notes.setdefault(path, rule("GL004").finding("launch", span, related=related, cause=cause))


def bears_on_launches(chunk: Chunk) -> bool:
    """Whether `read_chunks` may take anything from it."""
    return bool(chunk.escapes or chunk.writes or (chunk.cell and "install" in chunk.text))


def kind_of(zero: Zero | None) -> object:
    """Launches of one kind make no difference to what DeepSpeed does."""
    return zero and (zero.stage, zero.init, zero.via, zero.is_guess)


def _files_of_module(dotted: str) -> list[str]:
    """Where it may be: as a module or as a package, and below `src` if the project is installed."""
    stem = dotted.replace(".", "/")
    return [f"{folder}{stem}{end}" for folder in ("", "src/") for end in (".py", "/__main__.py")]


def _takes_the_default(before_the_script: Sequence[str]) -> bool:
    is_accelerate = ("accelerate", "launch") in pairwise(map(os.path.basename, before_the_script))
    return is_accelerate and not any(map(CHOOSES_A_BACKEND.match, before_the_script))


def _installed_config(words: Sequence[str]) -> str | None:
    """The file that a command copies or links to where accelerate looks for its default."""
    is_copy = len(words) > 2 and words[0] in ("cp", "ln", "mv")
    return words[-2] if is_copy and words[-1].endswith(f"accelerate/{DEFAULT_CONFIG}") else None


def _arguments(command: shell.Command, position: int) -> Iterator[tuple[str, ...]]:
    """Of the script at this position: as they are written, and with all that may be changed left open."""
    yield shell.arguments(command.words[position + 1 :])
    name, firm = os.path.basename(command.words[position]), command.firm_words
    after = (firm[n + 1 :] for n, word in enumerate(firm) if os.path.basename(word) == name)
    yield shell.arguments(next(after, (shell.ANY_WORDS,)))


def _stage(value: object) -> int | None:
    return next((n for n in range(4) if value in (n, str(n))), None)


def _zero(stage: object, chunk: Chunk, key: str, via: str) -> Zero:
    rows = chunk.writes.content.split("\n") if chunk.writes else chunk.rows
    row = next((n for n, line in enumerate(rows, 1) if re.search(key, line.partition("#")[0])), 1)
    number = _stage(stage)
    says = "the ZeRO stage is left open here" if number is None else f"ZeRO stage {number}"
    return Zero(number, (Step(chunk.span_of(row), says),), via=via)
