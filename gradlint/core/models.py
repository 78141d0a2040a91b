"""The module trees of library models, read from rules/models/. scripts/models generates them.

>>> kind = model_type("Qwen/Qwen2.5-0.5B-Instruct")
>>> newest, older = architectures("transformers.AutoModelForSequenceClassification", kind)
>>> newest.name, newest.base, newest.heads
('Qwen2ForSequenceClassification', 'model', ('score',))
>>> list(newest.root.parameter_names())[:2]
['model.embed_tokens.weight', 'model.layers.0.self_attn.q_proj.weight']

Each release has a folder of JSON files, with a line for each model, part or word. Every file gives
`format = 1`, the library and the release.

    index.json        each model's family, the Auto classes' mappings, and what could not be built (`unbuilt`)
    words.json        the words of all models
    00.json, ...      the families, spread by the CRC-32 of their names, so that a lookup reads only one file
    checkpoints.json  names that transformers' docstrings load as one type only, if they also spell that type

Beside the folders, checkpoints.toml has patterns for well-known publishers. It alone is not generated.

A family lists each distinct subtree once, under its class's name. `~2` marks a second shape of a class. A
bare word is a parameter, `name=Label` a child, and `0..31=Label` a run of equal blocks:

    "nn.Linear": "weight",
    "LlamaMLP": "gate_proj=nn.Linear up_proj=nn.Linear down_proj=nn.Linear act_fn=SiLUActivation",
    "nn.ModuleList": "0..31=LlamaDecoderLayer",
    "nn.Linear~2": "weight bias"

A model's words are its family's, its own, and the names in its tree. In a word, `#` stands for 0 to 63.
"""

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any

from gradlint.core import data

TABLE = data.RULES / "models"
COUNTED = 64  # a word such as `layer#` stands for `layer0` to `layer63`
TIMM_PREFIXES = ("hf_hub:timm/", "hf-hub:timm/", "timm/")


@dataclass(frozen=True, eq=False)
class Part:
    """One module of a tree. Equal modules are one object."""

    cls: str  # "torch.nn.Linear" for torch's classes and their subclasses, else the bare name
    parameters: tuple[str, ...]  # its own
    children: Mapping[str, "Part"]  # as named_children(), in torch's order

    def modules(self, name: str = "") -> Iterator[tuple[str, "Part"]]:
        """As named_modules(), but a module with two parents comes under both."""
        yield name, self
        for key, child in self.children.items():
            yield from child.modules(f"{name}.{key}" if name else key)

    def parameter_names(self) -> Iterator[str]:
        """As named_parameters(), but a tied parameter comes under each of its names."""
        for name, part in self.modules():
            yield from (f"{name}.{own}" if name else own for own in part.parameters)

    def attributes(self) -> set[str]:
        """The undotted names of all modules and parameters below this one, without the blocks' numbers."""
        parts = [self]
        for part in parts:
            parts.extend(child for child in set(part.children.values()) if child not in parts)
        return {name for part in parts for name in (*part.parameters, *part.children) if not name.isdigit()}


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str
    library: str
    release: str
    root: Part
    base: str | None  # the attribute that holds the base model, if there are heads around it
    heads: tuple[str, ...]  # what has parameters beside `base`, or else the library's classifier
    tied: tuple[tuple[str, str], ...]  # (left out of named_parameters() if tied, kept)
    words: frozenset[str]  # each name that any config could give to a module or parameter
    is_open: bool  # a config can swap in another architecture, whose names are not in `words`
    is_exact: bool  # the name fixes the number of blocks
    shared: tuple[tuple[str, str], ...] = ()  # (left out of named_modules() with all below it, kept)
    is_headless: bool = False  # timm: these weights have no classifier unless `num_classes` asks for one


@cache
def architectures(maker: str, name: str | None = None) -> tuple[Architecture, ...]:
    """What a call of `maker` builds in each release of the table, newest first.

    `name` is what a factory is asked for: a model type for an Auto class, else the name of a model.
    """
    library = maker.partition(".")[0]
    if library == "timm" and name:
        name = next((name.removeprefix(each) for each in TIMM_PREFIXES if name.startswith(each)), name)
    found = []
    for folder in _releases().get(library, ()):
        index = _read(folder / "index.json")
        model = _model_of(index, maker, name)
        if model in index["models"]:
            found.append(_architecture(folder, model, name in index.get("headless", ())))
    return tuple(found)


@cache
def known_names(library: str) -> frozenset[str]:
    """The `words` of all of a library's architectures."""
    folders = _releases().get(library, ())
    return spelled_out(word for folder in folders for word in _read(folder / "words.json")["words"])


def model_type(checkpoint: str) -> str | None:
    """transformers' `model_type` for a well-known name on the hub, or None unless it is sure."""
    publisher, _, name = checkpoint.lower().rpartition("/")
    patterns = {} if checkpoint.startswith("/") else _publishers().get(publisher, {})
    kinds = {kind for kind, pattern in patterns.items() if re.fullmatch(pattern, name, re.IGNORECASE)}
    if not kinds:
        examples = (_read(folder / "checkpoints.json") for folder in _releases()["transformers"])
        kinds = {each["checkpoints"].get(checkpoint.lower()) for each in examples} - {None}
    return kinds.pop() if len(kinds) == 1 else None


def shard_of(family: str, shards: int) -> str:
    return f"{zlib.crc32(family.encode()) % shards:02}.json"


def _model_of(index: dict[str, Any], maker: str, name: str | None) -> str | None:
    library, last = index["library"], maker.rpartition(".")[2]
    if last in index["factories"]:
        if library == "timm" and name:
            name = name.partition(".")[0]  # the rest names the weights
        elif library == "open_clip" and name:
            name = name.replace("/", "-")
        elif library == "torchvision" and name:
            name = name.lower()
        return name
    if last in index.get("auto", ()):
        return index["auto"][last].get(name)  # type: ignore[no-any-return]
    if library == "torchvision":  # `resnet50` is another model in `quantization`
        return f"quantized_{last}" if ".quantization." in maker else last
    return last


@cache
def _architecture(folder: Path, name: str, is_headless: bool) -> Architecture:
    index = _read(folder / "index.json")
    key = index["models"][name]
    family = _read(folder / shard_of(key, index["shards"]))["families"][key]
    model = family["models"][name]
    root = _part(family["parts"], model["root"], {})
    words = f"{family['words']} {model.get('words', '')}".split()
    return Architecture(
        name=name,
        library=index["library"],
        release=index["release"],
        root=root,
        base=model.get("base"),
        heads=tuple(model.get("heads", ())),
        tied=tuple(model.get("tied", {}).items()),
        words=spelled_out(words) | root.attributes(),
        is_open=model.get("open", False),
        is_exact=index["exact"],
        shared=tuple(model.get("shared", {}).items()),
        is_headless=is_headless,
    )


def _part(lines: dict[str, str], label: str, made: dict[str, Part]) -> Part:
    """A line is like `weight bias norm=LayerNorm~2 0..11=Block`: parameters, then children."""
    if label not in made:
        parameters, children = [], {}
        for entry in lines[label].split():
            key, _, child = entry.partition("=")
            if not child:
                parameters.append(key)
                continue
            first, _, last = key.partition("..")
            keys = map(str, range(int(first), int(last) + 1)) if last else [key]
            children.update(dict.fromkeys(keys, _part(lines, child, made)))
        cls = label.partition("~")[0]
        cls = f"torch.{cls}" if cls.startswith("nn.") else cls
        made[label] = Part(cls, tuple(parameters), MappingProxyType(children))
    return made[label]


def spelled_out(words: Iterable[str]) -> frozenset[str]:
    return frozenset(
        word.replace("#", str(number)) for word in words for number in range(COUNTED if "#" in word else 1)
    )


@cache
def _releases() -> dict[str, list[Path]]:
    """Each library's folders, which are named like `timm-1.0.32`, newest first."""
    folders: dict[str, list[Path]] = {}
    for folder in sorted(TABLE.glob("*-[0-9]*"), key=_numbers, reverse=True):
        folders.setdefault(folder.name.partition("-")[0], []).append(folder)
    return folders


def _numbers(folder: Path) -> list[int]:
    return [int(number) for number in folder.name.partition("-")[2].split(".")]


@cache
def _publishers() -> dict[str, dict[str, str]]:
    publishers: dict[str, dict[str, str]] = data.read(TABLE / "checkpoints.toml")["publishers"]
    return publishers


@cache
def _read(path: Path) -> dict[str, Any]:
    table: dict[str, Any] = json.loads(path.read_bytes())
    data.require_format(path, table.get("format"), data.FORMAT)
    return table
