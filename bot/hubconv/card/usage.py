"""How to load an output, and how to make it again."""

import json
import re
import shlex
from collections.abc import Sequence

from hubconv.card import markdown
from hubconv_core.receipt import OutputRecord
from hubconv_core.source.tree import join

_CLASS_NAME = re.compile(r"[A-Z][A-Za-z0-9_]{0,99}")


def command(record: OutputRecord) -> str:
    source, options = record.source, record.options
    location = f"{source.repo}@{source.commit}" if source.repo else f"path/to/{source.name}"
    file = source.file
    if file and not source.repo and file.startswith(source.name):
        location, file = f"path/to/{file}", None
    words = ["hubconv", "convert", location, "--to", record.target, "--for", record.loader]
    given: dict[str, Sequence[object]] = {
        "--file": [file],
        "--component": [source.component],
        "--family": [options.family],
        "--keep": options.keep,
        "--exclude": options.exclude,
        "--max-shard-size": [options.max_shard_size],
    }
    for option, values in given.items():
        words += [word for value in values if value for word in (option, str(value))]
    return shlex.join(map(markdown.printable, words))


def loading(record: OutputRecord, repo: str | None, revision: str | None = None) -> str:
    """Markdown with a snippet that runs as written: against `repo`, or else in the output folder."""
    place = f"model_id = {_literal(repo)}" if repo else 'model_id = "."  # this folder, or its repo ID'
    at = f", revision={_literal(revision)}" if revision else ""
    if record.loader == "transformers":
        return _transformers(record, place, at)
    if record.loader == "diffusers":
        return _diffusers(record, place, at)
    if record.loader == "comfyui":
        return _comfyui(record, repo, revision)
    return _native(record, repo, at)


def _literal(value: str) -> str:
    return json.dumps(value)


def _class(record: OutputRecord) -> str:
    name = record.hints.get("class", "")
    return name if _CLASS_NAME.fullmatch(name) and "custom_code" not in record.hints else "AutoModel"


def _subfolder(folder: str) -> str:
    return f", subfolder={_literal(folder)}" if folder else ""


def _transformers(record: OutputRecord, place: str, at: str) -> str:
    name = _class(record)
    source = (
        f"from transformers import {name}\n\n{place}\n"
        f"model = {name}.from_pretrained(model_id{_subfolder(record.folder)}{at})"
    )
    remarks = []
    if record.target == "fp8":
        remarks.append(
            "Install `compressed-tensors` beside `transformers`. It expands the weights at the first "
            "forward pass; vLLM reads the same format and keeps them in 8 bits."
        )
    elif record.target.startswith("fp8"):
        remarks.append("transformers upcasts these weights on load, so they save disk and no memory.")
    if "custom_code" in record.hints:
        remarks.append(
            "The repo has model code of its own. Read it before you pass `trust_remote_code=True`."
        )
    return "\n\n".join([*remarks, markdown.block("python", source)])


def _diffusers(record: OutputRecord, place: str, at: str) -> str:
    dtype = {"fp16": "float16", "fp32": "float32"}.get(record.target, "bfloat16")
    options = f"{at}, torch_dtype=torch.{dtype}"
    denoisers = [name for name in record.hints.get("denoisers", "").split(",") if name.isidentifier()]
    paths = {file.path for file in record.files}
    if denoisers and "model_index.json" in paths:
        imports = "DiffusionPipeline"
        lines = [f"pipe = DiffusionPipeline.from_pretrained(model_id{options})"]
        models = [f"pipe.{name}" for name in denoisers]
    else:
        imports = _class(record)
        models = denoisers or ["model"]
        lines = [
            f"{model} = {imports}.from_pretrained("
            f"model_id{_subfolder(join(record.folder, model) if denoisers else record.folder)}{options})"
            for model in models
        ]
    remarks = []
    if record.target.startswith("fp8"):
        storage = "float8_e5m2" if record.target == "fp8-e5m2" else "float8_e4m3fn"
        casting = f"enable_layerwise_casting(storage_dtype=torch.{storage}, compute_dtype=torch.{dtype})"
        lines += [f"{model}.{casting}" for model in models]
        remarks.append("diffusers upcasts fp8 weights on load. Layerwise casting keeps the saving in memory.")
    source = "\n".join(["import torch", f"from diffusers import {imports}", "", place, *lines])
    return "\n\n".join([*remarks, markdown.block("python", source)])


def _comfyui(record: OutputRecord, repo: str | None, revision: str | None) -> str:
    paths = [file.path for file in record.weight_files]
    folder = "ComfyUI/models/diffusion_models"
    at = ["--revision", revision] if revision else []
    words = (
        ["hf", "download", repo, *paths, *at, "--local-dir", folder] if repo else ["cp", "--", *paths, folder]
    )
    advice = (
        "Load it with the **Load Diffusion Model** node, leaving `weight_dtype` at `default`. A file that "
        "also holds the VAE can go in `models/checkpoints` instead."
    )
    return f"{markdown.block('sh', shlex.join(map(markdown.printable, words)))}\n\n{advice}"


def _native(record: OutputRecord, repo: str | None, at: str) -> str:
    part = record.weight_files[0].part if record.weight_files else None
    paths = [_literal(file.path) for file in record.weight_files if file.part == part]
    lines = ["from huggingface_hub import hf_hub_download"] if repo else []
    lines += [
        "from safetensors.torch import load_file",
        "",
        "state_dict = {}",
        f"for name in [{', '.join(paths)}]:",
    ]
    path = f"hf_hub_download({_literal(repo)}, name{at})" if repo else "name"
    lines.append(f"    state_dict.update(load_file({path}))")
    advice = "The tensors have the source's names and no scales, so the model's own code loads them."
    return f"{advice}\n\n" + markdown.block("python", "\n".join(lines))
