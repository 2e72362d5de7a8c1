"""How to load an output, and how to make it again."""

import shlex
from collections.abc import Sequence
from urllib.parse import quote

from hubconv.card import markdown
from hubconv.card.gguf_usage import loading_gguf
from hubconv.card.snippets import (
    Location,
    class_name,
    fetching,
    literal,
    model_id_line,
    pipeline_name,
    subfolder_argument,
)
from hubconv_core.formats.png import THUMBNAIL_NAME, manifest_path
from hubconv_core.receipt.records import GivenFile, OutputRecord, SourceRecord
from hubconv_core.source.tree import join
from hubconv_core.targets import format_of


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
        "--onto": [record.base and _location(record.base)],
        "--lora": [f"{_location(lora.source)}:{lora.strength:g}" for lora in record.loras],
        "--keep": options.keep,
        "--exclude": options.exclude,
        "--tensor-type": options.tensor_type,
        "--arch": [options.arch],
        "--imatrix": [_given(options.imatrix)],
        "--calibration": [_given(options.calibration)],
        "--max-shard-size": [options.max_shard_size],
    }
    for option, values in given.items():
        words += [word for value in values if value for word in (option, str(value))]
    if options.scale_search is not None:
        words.append("--scale-search" if options.scale_search else "--no-scale-search")
    return shlex.join(map(markdown.printable, words))


def _given(file: GivenFile | None) -> str | None:
    return (file.address or f"path/to/{file.name}") if file else None


def _location(source: SourceRecord) -> str:
    return source.pinned or f"path/to/{source.file or source.name}"


def loading(record: OutputRecord, location: Location) -> str:
    """Markdown with a snippet that runs as written: against the repo, or else in the output folder."""
    if format_of(record.target) == "gguf":
        return loading_gguf(record, location)
    writers = {
        "transformers": _transformers,
        "diffusers": _diffusers,
        "comfyui": _comfyui,
        "modelopt": _modelopt,
    }
    return (
        _png(record, location)
        if record.target == "png"
        else writers.get(record.loader, _native)(record, location)
    )


def is_compressed_tensors(record: OutputRecord) -> bool:
    return record.loader == "transformers" and record.target in ("fp8", "int8", "nvfp4", "mxfp8")


def _transformers(record: OutputRecord, location: Location) -> str:
    name = class_name(record)
    source = (
        f"from transformers import {name}\n\n{model_id_line(location)}\n"
        f"model = {name}.from_pretrained(model_id{subfolder_argument(join(location.folder, record.folder))})"
    )
    remarks = []
    if is_compressed_tensors(record):
        remarks.append(
            "Install `compressed-tensors` beside `transformers`. It expands the weights at the first "
            "forward pass; vLLM reads the same format and keeps them small."
        )
    elif record.target.startswith("fp8"):
        remarks.append("transformers upcasts these weights on load, so they save disk and no memory.")
    if "custom_code" in record.hints:
        remarks.append(
            "The repo has model code of its own. Read it before you pass `trust_remote_code=True`."
        )
    return "\n\n".join([*remarks, markdown.block("python", source)])


def _diffusers(record: OutputRecord, location: Location) -> str:
    dtype = "torch." + {"fp16": "float16", "fp32": "float32"}.get(record.target, "bfloat16")
    folder, origin = join(location.folder, record.folder), record.source.repo
    denoisers = [name for name in record.hints.get("folders", "").split(",") if name.isidentifier()]
    imports, lines, models = [], [], denoisers or ["model"]
    if denoisers and not folder:
        imports.append("DiffusionPipeline")
        lines.append(f"pipe = DiffusionPipeline.from_pretrained(model_id, dtype={dtype})")
        models = [f"pipe.{name}" for name in denoisers]
    else:
        # A pipeline cannot be loaded from a subfolder, but its denoisers can.
        imports.append(class_name(record))
        for name in models:
            subfolder = subfolder_argument(join(folder, name) if denoisers else folder)
            subfolder += f", variant={literal(record.hints['variant'])}" if "variant" in record.hints else ""
            lines.append(f"{name} = {imports[0]}.from_pretrained(model_id{subfolder}, dtype={dtype})")
        if denoisers and origin:
            imports.append(pipeline_name(record))
            given = "".join(f", {name}={name}" for name in denoisers)
            lines.append(f"pipe = {imports[-1]}.from_pretrained({literal(origin)}{given}, dtype={dtype})")
    remarks = []
    if record.target.startswith("fp8"):
        storage = "torch.float8_e5m2" if record.target == "fp8-e5m2" else "torch.float8_e4m3fn"
        lines += [
            f"{model}.enable_layerwise_casting(storage_dtype={storage}, compute_dtype={dtype})"
            for model in models
        ]
        remarks.append("diffusers upcasts fp8 weights on load. Layerwise casting keeps the saving in memory.")
    opening = [
        "import torch",
        f"from diffusers import {', '.join(sorted(imports))}",
        "",
        model_id_line(location),
    ]
    return "\n\n".join([*remarks, markdown.block("python", "\n".join(opening + lines))])


def _modelopt(record: OutputRecord, location: Location) -> str:
    folder = join(location.folder, record.folder)
    names = [name for name in record.hints.get("folders", "").split(",") if name.isidentifier()]
    lines = [
        "import hubconv",
        *[f"from diffusers import {pipeline_name(record)}"] * bool(names),
        "",
        model_id_line(location),
    ]
    for name in names or [""]:
        component = f", component={literal(join(folder, name))}" if folder or name else ""
        lines.append(f"{name or 'model'} = hubconv.load_quantized(model_id{component})")
    if names:
        rest = literal(record.source.repo) if folder and record.source.repo else "model_id"
        given = "".join(f", {name}={name}" for name in names)
        lines.append(f"pipe = {pipeline_name(record)}.from_pretrained({rest}{given}, dtype={names[0]}.dtype)")
    advice = "SGLang and vLLM read this layout. hubconv's `calibrate` extra simulates it in torch:"
    return f"{advice}\n\n" + markdown.block("python", "\n".join(lines))


def _comfyui(record: OutputRecord, location: Location) -> str:
    if "text_encoder" in record.hints:
        command = fetching(record, location, "ComfyUI/models/text_encoders")
        return f"{command}\n\nLoad it with the **Load CLIP** node."
    version = {"int8": "0.27", "int8-convrot": "0.27", "mxfp8": "0.18", "nvfp4": "0.8"}.get(record.target)
    return (
        f"{fetching(record, location, 'ComfyUI/models/diffusion_models')}\n\n"
        "Load it with the **Load Diffusion Model** node, leaving `weight_dtype` at `default`. A file that "
        "also holds the VAE can go in `models/checkpoints` instead."
        + f" It needs ComfyUI {version} or later."
        * bool(version)
    )


def _png(record: OutputRecord, location: Location) -> str:
    picture = join(location.folder, record.weight_files[0].path)
    paths = [literal(path) for path in (picture, manifest_path(picture))]
    if location.repo:
        paths = [f"hf_hub_download({literal(location.repo)}, {path})" for path in paths]
    lines = [
        "import json",
        "import numpy as np",
        *["from huggingface_hub import hf_hub_download"] * bool(location.repo),
        "from PIL import Image",
        "",
        "Image.MAX_IMAGE_PIXELS = None",
        f"pixels = np.asarray(Image.open({paths[0]})).reshape(-1, 3).astype(np.uint16)",
        "values = (pixels[:, 0] << 8 | pixels[:, 1]).view(np.float16)",
        "state_dict = {}",
        f'for entry in json.load(open({paths[1]}))["params"]:',
        '    state_dict[entry["name"]] = values[: entry["numel"]].reshape(entry["shape"])',
        '    values = values[entry["numel"] :]',
    ]
    thumbnails = [file.path for file in record.files if file.path.endswith(THUMBNAIL_NAME)]
    shown = [f"![Every few pixels of the weights]({quote(path)})" for path in thumbnails]
    advice = "Resizing or recompressing the picture destroys it. `hubconv convert` takes it as a source."
    return "\n\n".join([*shown, advice, markdown.block("python", "\n".join(lines))])


def _native(record: OutputRecord, location: Location) -> str:
    files = record.weight_files
    paths = [literal(join(location.folder, file.path)) for file in files if file.part == files[0].part]
    path = f"hf_hub_download({literal(location.repo)}, name)" if location.repo else "name"
    lines = [
        *["from huggingface_hub import hf_hub_download"] * bool(location.repo),
        "from safetensors.torch import load_file",
        "",
        "state_dict = {}",
        f"for name in [{', '.join(paths)}]:",
        f"    state_dict.update(load_file({path}))",
    ]
    advice = "The tensors have the source's names and no scales, so the model's own code loads them."
    return f"{advice}\n\n" + markdown.block("python", "\n".join(lines))
