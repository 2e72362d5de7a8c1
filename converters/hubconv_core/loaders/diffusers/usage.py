"""The card's snippets for diffusers."""

from hubconv_core.loaders.snippets import (
    Location,
    class_name,
    denoiser_folders,
    download_import,
    literal,
    local_path,
    model_id_line,
    pipeline_name,
    python_block,
    subfolder_argument,
)
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.tree import join
from hubconv_core.tables.schemes import BF16
from hubconv_core.tables.targets import TARGETS


def safetensors_usage(record: OutputRecord, location: Location) -> str:
    scheme = TARGETS[record.target].scheme
    computes_in = scheme if scheme and not scheme.quantizes else BF16
    dtype = f"torch.{computes_in.torch_name}"
    folder = join(location.folder, record.folder)
    denoisers = denoiser_folders(record)
    if denoisers and not folder:
        imports = ["DiffusionPipeline"]
        lines = [f"pipe = DiffusionPipeline.from_pretrained(model_id, dtype={dtype})"]
        models = [f"pipe.{name}" for name in denoisers]
    else:
        imports, lines = _loading_components(record, folder, dtype)
        models = denoisers or ["model"]
    remarks = []
    if scheme and scheme.quantizes:
        arguments = f"storage_dtype=torch.{scheme.torch_name}, compute_dtype={dtype}"
        lines += [f"{model}.enable_layerwise_casting({arguments})" for model in models]
        remarks.append("diffusers upcasts fp8 weights on load. Layerwise casting keeps the saving in memory.")
    opening = [
        "import torch",
        f"from diffusers import {', '.join(sorted(imports))}",
        "",
        model_id_line(location),
    ]
    return "\n\n".join([*remarks, python_block(opening + lines)])


def _loading_components(record: OutputRecord, folder: str, dtype: str) -> tuple[list[str], list[str]]:
    """Gives imports and lines of code. Denoisers can be loaded from a subfolder, and a pipeline cannot."""
    model_class = class_name(record)
    variant = f", variant={literal(record.hints.variant)}" if record.hints.variant else ""
    denoisers = denoiser_folders(record)
    folders = {name: join(folder, name) for name in denoisers} or {"model": folder}
    lines = [
        f"{name} = {model_class}.from_pretrained(model_id{subfolder_argument(own)}{variant}, dtype={dtype})"
        for name, own in folders.items()
    ]
    if not denoisers or not record.source.repo:
        return [model_class], lines
    pipeline = pipeline_name(record)
    given = "".join(f", {name}={name}" for name in denoisers)
    lines.append(f"pipe = {pipeline}.from_pretrained({literal(record.source.repo)}{given}, dtype={dtype})")
    return [model_class, pipeline], lines


def gguf_usage(record: OutputRecord, location: Location) -> str:
    name = class_name(record)
    path = join(location.folder, record.weight_files[0].path)
    if record.hints.config_folder is None:
        remarks = ["Fill in the model's class and its diffusers repo, which a single file does not name."]
        config = '"org/the-diffusers-repo", subfolder="transformer"'
    else:
        remarks = []
        config = literal(record.source.repo or f"path/to/{record.source.name}")
        config += subfolder_argument(record.hints.config_folder)
    lines = [
        "import torch",
        f"from diffusers import GGUFQuantizationConfig, {name}",
        *download_import(location),
        "",
        f"model = {name}.from_single_file(",
        f"    {local_path(location, literal(path))},",
        f"    config={config},",
        "    quantization_config=GGUFQuantizationConfig(compute_dtype=torch.bfloat16),",
        "    dtype=torch.bfloat16,",
        ")",
    ]
    return "\n\n".join([*remarks, python_block(lines)])
