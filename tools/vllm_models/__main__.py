"""Draws vLLM's models again: `python -m tools.vllm_models [CLASS...]`, where vLLM and hubconv both import."""

import argparse
import gzip
import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from benchmarks.census.tiny_configs import classes_of
from hubconv_core.models import vllm_models
from hubconv_core.models.vllm_models import VLLM_MODELS_FILE, VllmModel
from tools.catalogue.storing import as_json
from tools.vllm_models import without_gpu
from tools.vllm_models.census import census_of
from tools.vllm_models.reading import listed_classes, read_class
from tools.vllm_models.subjects import base_prefix_of, name_tower_as_published, save_tiny, subjects
from tools.vllm_models.tracing import trace

_HOPPER = 90


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", nargs="*", help="only these; the other entries stay")
    parser.add_argument("--work", type=Path, help="a folder that keeps the tiny models for the next run")
    parser.add_argument("--census-only", action="store_true", help="only judge hubconv's outputs again")
    arguments = parser.parse_args()
    without_gpu.start(_HOPPER)
    with tempfile.TemporaryDirectory() as temporary:
        work = arguments.work or Path(temporary)
        entries = dict(vllm_models.entries()) if arguments.classes or arguments.census_only else {}
        if not arguments.census_only:
            entries |= _drawn(arguments.classes, work)
        wanted = [name for name in arguments.classes or entries if name in entries]
        # hubconv would refuse what failed before, and it would never be tried again.
        entries |= {name: replace(entries[name], failing_targets=()) for name in wanted}
        _write(entries)
        for name in wanted:
            if entries[name].was_loaded and (work / name).is_dir():
                entries[name] = replace(entries[name], failing_targets=census_of(work / name))
        _write(entries)


def _drawn(only: list[str], work: Path) -> dict[str, VllmModel]:
    listed = listed_classes()
    entries = {name: _as_read(name) for name in listed if name in only or not only}
    loaded: dict[tuple[str, str], VllmModel] = {}
    for model_type, name in subjects():
        if only and name not in only:
            continue
        entry = entries.get(name, VllmModel(is_listed=False))
        entry = replace(entry, model_type=model_type, base_prefix=base_prefix_of(name))
        try:
            entry = _as_loaded(name, entry, work / name)
            loaded[model_type, listed.get(name, "")] = entry
        except Exception as error:
            print(f"{name} was not loaded: {error!r:.200}")
        if entry.is_listed or entry.was_loaded:
            entries[name] = entry
    # The classes of one type that one module of vLLM serves have the same blocks.
    for (model_type, module), entry in loaded.items():
        for name in classes_of(model_type):
            if name in entries and listed.get(name) == module and not entries[name].was_loaded:
                entries[name] = entry
    return entries


def _as_read(name: str) -> VllmModel:
    try:
        return read_class(name)
    except Exception as error:
        print(f"{name} was not imported: {error!r:.200}")
        return VllmModel()


def _as_loaded(name: str, entry: VllmModel, folder: Path) -> VllmModel:
    if not folder.is_dir():
        save_tiny(entry.model_type, name, folder)
    try:
        return trace(folder, entry)
    except (KeyError, ValueError) as error:
        if "vision" not in str(error):
            raise
    name_tower_as_published(folder)
    return trace(folder, entry)


def _write(entries: Mapping[str, VllmModel]) -> None:
    lines = [
        f"{name}\t{json.dumps(as_json(each), separators=(',', ':'))}\n" for name, each in entries.items()
    ]
    VLLM_MODELS_FILE.write_bytes(gzip.compress("".join(sorted(lines)).encode(), mtime=0))
    vllm_models.entries.cache_clear()


if __name__ == "__main__":
    main()
