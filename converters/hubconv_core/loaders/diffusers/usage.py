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
from hubconv_core.models.blueprint import DiffusersTraits
from hubconv_core.models.catalogue import catalogued_denoiser
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.tree import join
from hubconv_core.tables.schemes import BF16
from hubconv_core.tables.targets import TARGETS

_SINGLE_FILE_IMPORT = (
    "from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES, FromOriginalModelMixin"
)
_LOADABLE = "Loadable"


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
        arguments += _skipping_argument(record)
        lines += [f"{model}.enable_layerwise_casting({arguments})" for model in models]
        remarks.append("diffusers upcasts fp8 weights on load. Layerwise casting keeps the saving in memory.")
    opening = [
        "import torch",
        f"from diffusers import {', '.join(sorted(imports))}",
        "",
        model_id_line(location),
    ]
    return "\n\n".join([*remarks, python_block(opening + lines)])


def _traits_of(record: OutputRecord) -> DiffusersTraits | None:
    blueprint = catalogued_denoiser({"_class_name": class_name(record)})
    return blueprint.diffusers if blueprint else None


def _skipping_argument(record: OutputRecord) -> str:
    """Names the modules to leave uncast, for a class that fails with those that diffusers leaves."""
    traits = _traits_of(record)
    if not traits or not traits.uncastable:
        return ""
    # The argument replaces diffusers' default patterns, so they are given again.
    patterns = ", ".join(map(literal, (*traits.uncastable, *traits.sensitive)))
    return f", skip_modules_pattern=({patterns})"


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
    # After a merge, the rest of the pipeline is the base's.
    repo = (record.base or record.source).repo
    if not denoisers or not repo:
        return [model_class], lines
    pipeline = pipeline_name(record)
    given = "".join(f", {name}={name}" for name in denoisers)
    lines.append(f"pipe = {pipeline}.from_pretrained({literal(repo)}{given}, dtype={dtype})")
    return [model_class, pipeline], lines


def gguf_usage(record: OutputRecord, location: Location) -> str:
    name = class_name(record)
    path = join(location.folder, record.weight_files[0].path)
    if record.hints.config_folder is None:
        remarks = ["Fill in the model's class and its diffusers repo, which a single file does not name."]
        config = '"org/the-diffusers-repo", subfolder="transformer"'
    else:
        remarks = []
        # After a merge, the config is the base's.
        owner = record.base or record.source
        config = literal(owner.repo or f"path/to/{owner.name}")
        config += subfolder_argument(record.hints.config_folder)
    lines = ["import torch", f"from diffusers import GGUFQuantizationConfig, {name}"]
    if _lacks_single_file_loader(record):
        remarks.append("diffusers may have no single-file loader for this class, so the code gives it one.")
        lines += [_SINGLE_FILE_IMPORT, *download_import(location), "", *_adding_a_loader(name)]
        name = _LOADABLE
    else:
        lines += download_import(location)
    lines += [
        "",
        f"model = {name}.from_single_file(",
        f"    {local_path(location, literal(path))},",
        f"    config={config},",
        "    quantization_config=GGUFQuantizationConfig(compute_dtype=torch.bfloat16),",
        "    dtype=torch.bfloat16,",
        ")",
    ]
    return "\n\n".join([*remarks, python_block(lines)])


def _lacks_single_file_loader(record: OutputRecord) -> bool:
    """Tells whether the file has the names of a class for which diffusers is not known to have a loader."""
    if record.hints.config_folder is None or class_name(record) == "AutoModel":
        return False
    traits = _traits_of(record)
    return not traits or not traits.has_single_file_loader


def _adding_a_loader(name: str) -> list[str]:
    """Gives code that lists the class for `from_single_file`, with names that need no conversion."""
    unchanged = '{"checkpoint_mapping_fn": lambda checkpoint, **_: checkpoint}'
    return [
        f"SINGLE_FILE_LOADABLE_CLASSES[{literal(name)}] = {unchanged}",
        f"{_LOADABLE} = type({literal(name)}, ({name}, FromOriginalModelMixin), {{}})",
    ]
