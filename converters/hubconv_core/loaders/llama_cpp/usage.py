"""The card's commands for llama.cpp and Ollama."""

import re
from collections.abc import Sequence

from hubconv_core import markdown
from hubconv_core.loaders.snippets import Location, fetching, shell
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.tree import join

_COMPANION_FLAGS = {"mmproj": "--mmproj", "vocoder": "--model-vocoder", "tokenizer": "--tts-speaker-file"}


def llama_cpp_usage(record: OutputRecord, location: Location) -> str:
    # llama.cpp finds a file's further shards from the first.
    firsts: dict[str | None, str] = {}
    for file in record.weight_files:
        firsts.setdefault(file.part, join(location.folder, file.path))
    paths = list(firsts.values())
    if record.hints.components:
        return _audio_usage(record, location, paths)
    model = ["--hf-repo", location.repo, "--hf-file", paths[0]] if location.repo else ["-m", paths[0]]
    commands = [["llama-cli", *model], ["llama-server", *model]]
    if len(record.weight_files) > 1:
        return f"{shell(*commands)}\n\nOllama does not read a split GGUF."
    if location.repo and not location.folder:
        tag = record.target.partition(":")[2].upper()
        return shell(*commands, ["ollama", "run", f"hf.co/{location.repo}:{tag}"])
    name = re.sub(r"[^a-z0-9.]+", "-", record.source.name.rpartition("/")[2].lower()).strip("-.") or "model"
    modelfile = markdown.block("dockerfile", markdown.printable(f"FROM ./{paths[0]}"))
    ollama = shell(["ollama", "create", name], ["ollama", "run", name])
    return f"{shell(*commands)}\n\nFor Ollama, save this as `Modelfile` beside it:\n\n{modelfile}\n\n{ollama}"


def _audio_usage(record: OutputRecord, location: Location, paths: Sequence[str]) -> str:
    command = ["llama-liquid-audio-cli"]
    for component, path in zip(record.hints.components, paths, strict=False):
        command += [_COMPANION_FLAGS.get(component, "-m"), path]
    sections = [fetching(record, location, ".")] if location.repo else []
    sections.append(
        "llama.cpp's LFM2-Audio runner takes a release's four files. `llama-mtmd-cli` needs only the "
        "backbone and `mmproj`, and answers in text."
    )
    return "\n\n".join([*sections, shell(command)])
