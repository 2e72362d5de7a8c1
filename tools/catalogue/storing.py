"""Reads and writes the whole of one of the catalogue's files."""

import gzip
import json
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path

from hubconv_core.models.blueprint import Blueprint


def as_json(value: object) -> object:
    """Gives a blueprint or a piece of one as plain data, without the fields that have their default."""
    if is_dataclass(value):
        stored = {}
        for field in fields(value):
            default = field.default if field.default_factory is MISSING else field.default_factory()
            if getattr(value, field.name) != default:
                stored[field.name] = as_json(getattr(value, field.name))
        return stored
    if isinstance(value, Mapping):
        return {key: as_json(each) for key, each in value.items()}
    return list(map(as_json, value)) if isinstance(value, tuple) else value


def read_catalogue(path: Path) -> dict[str, Blueprint]:
    """Reads the file anew. hubconv's own reader keeps what it has read."""
    lines = gzip.decompress(path.read_bytes()).decode().splitlines()
    blueprints = (Blueprint.from_json(json.loads(line.partition("\t")[2])) for line in lines)
    return {each.model_type: each for each in blueprints}


def write_catalogue(path: Path, blueprints: Iterable[Blueprint]) -> None:
    lines = [
        f"{each.model_type}\t{json.dumps(as_json(each), separators=(',', ':'))}\n" for each in blueprints
    ]
    path.write_bytes(gzip.compress("".join(sorted(lines)).encode(), mtime=0))
