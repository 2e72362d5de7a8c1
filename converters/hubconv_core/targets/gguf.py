"""`gguf:TYPE`: one file for each denoiser, for a vocoder, or for a GGUF that is requantized."""

import posixpath
import re
from collections import Counter

import gguf as gguf_library

from hubconv_core.dtypes import FULL_PRECISION
from hubconv_core.errors import HubconvError, UsageError, some_of
from hubconv_core.formats import gguf
from hubconv_core.globs import Globs
from hubconv_core.plan import Item, Output, PlannedFile, describe_types
from hubconv_core.source import lfm2_audio
from hubconv_core.source.model import Part
from hubconv_core.source.weight_sets import STANDARD_STEMS
from hubconv_core.targets.gguf_encoder import GgufEncoder
from hubconv_core.targets.gguf_types import IMAGE_ARCHITECTURES, MIXES, fitting
from hubconv_core.targets.job import KEPT_BY_USER, Job
from hubconv_core.targets.linear import check_coverage
from hubconv_core.targets.packaging import check_fits_output, hints_for, side_files
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Tensor

_MAX_NAME_BYTES = {"llama.cpp": 63, "comfyui": 127, "diffusers": 1000}
_SMALL_ELEMENTS = 1024
_INTEGERS = ("I8", "I16", "I32", "I64")
# llama.cpp reads these only as floats.
_NEVER_QUANTIZED = re.compile(
    r"norm|ffn_gate_inp|conv|pos_embd|position_embd|token_types|time_mix|altup|laurel|rel_b"
)
_TABLE = re.compile(r"(emb(ed|edding|eddings)?|table|tokens)\.weight$")
_TYPE_IN_NAME = re.compile(r"[-_.](i?q\d\w*|b?f16|f32|fp16|fp32)$", re.IGNORECASE)


def plan(job: Job) -> Output:
    if job.recipe.max_shard_size:
        raise UsageError(
            "hubconv writes each GGUF as one file, so --max-shard-size does not apply. Leave it out."
        )
    parts = job.model.primary_parts
    job.check_globs(parts)
    files = [_file(job, part) for part in parts]
    check_fits_output(job, files)
    stored = [item.specs[0] for file in files for item in file.items]
    bits = 8 * sum(spec.size for spec in stored) / max(sum(spec.count for spec in stored), 1)
    hints = {**hints_for(job), "bits_per_weight": f"{bits:.2f}"}
    if job.loader == "diffusers" and parts[0].library == "diffusers":
        hints["config_folder"] = parts[0].weights.folder
    return Output(
        target=job.target.name,
        loader=job.loader,
        description=f"GGUF {_type_name(job)}: {MIXES[job.target.variant].summary.partition(';')[0]}",
        files=files + side_files(job, files, licences_only=True),
        shares_folder=True,
        source_size=sum(
            item.tensor.extent.size if _from_gguf(parts[0]) else item.tensor.size
            for file in files
            for item in file.items
        ),
        hints=hints,
        notes=[*job.model.notes, *_notes(job, files)],
    )


def _type_name(job: Job) -> str:
    return job.target.variant.upper()


def _from_gguf(part: Part) -> bool:
    return part.weights.format == "gguf"


def _file(job: Job, part: Part) -> PlannedFile:
    fields = _fields(job, part)
    overrides = [(Globs([pattern]), dtype) for pattern, dtype in reversed(job.recipe.tensor_types)]
    ordered = sorted(job.tensors(part), key=lambda pair: pair[0].position)
    items = [_item(job, part, tensor, keep, overrides) for tensor, keep in ordered]
    if job.loader != "llama.cpp":
        check_coverage(job, part, items)
    if not items:
        raise HubconvError(f"No tensor of {part.weights.label} is left. Check the source and --exclude.")
    limit = _MAX_NAME_BYTES[job.loader]
    if too_long := [item.tensor.name for item in items if len(item.tensor.name.encode()) > limit]:
        raise HubconvError(
            f"{job.loader} rejects a GGUF with names over {limit} bytes, such as {some_of(too_long)}. "
            "Leave them out with --exclude, or rename them."
        )
    stored = [item.specs[0] for item in items]
    layout = [spec for item in items for spec in item.specs]
    path = job.recipe.file_name or _file_name(job, part)
    return PlannedFile(
        path,
        gguf.header(fields, stored),
        items,
        layout,
        part.weights.label,
        f"GGUF, {describe_types(stored)}",
    )


def _item(job: Job, part: Part, tensor: Tensor, keep: bool, overrides: list[tuple[Globs, str]]) -> Item:
    if tensor.dtype not in FULL_PRECISION:
        if tensor.dtype not in _INTEGERS:
            raise HubconvError(
                f"GGUF has no type for {tensor.name} ({tensor.dtype}). Leave it out with --exclude."
            )
        return Item(tensor, GgufEncoder(tensor.dtype), "not floating point")
    if keep:
        return Item(tensor, GgufEncoder("F16" if tensor.read_dtype == "F16" else "F32"), KEPT_BY_USER)
    mix, reason = MIXES[job.target.variant], _reason_to_keep(job, part, tensor)
    is_weight = len(tensor.shape) > 1 and tensor.name.endswith("weight") and tensor.count > _SMALL_ELEMENTS
    chosen = next((dtype for globs, dtype in overrides if globs.match(tensor.name)), None)
    # Whatever --tensor-type says, a loader unpacks only the matrices that it multiplies by.
    is_linear = (
        is_weight and len(tensor.shape) == 2 and job.loader != "llama.cpp" and not _TABLE.search(tensor.name)
    )
    if reason is None or (chosen and is_linear):
        return Item(tensor, GgufEncoder(fitting(chosen or mix.type_for(tensor.name), tensor.shape[-1])))
    may_narrow = is_weight and len(tensor.shape) < 5 and job.loader != "llama.cpp"
    narrows = may_narrow and (chosen or mix.base) not in ("F32", "BF16")
    return Item(tensor, GgufEncoder("F16" if narrows else "F32"), reason)


def _reason_to_keep(job: Job, part: Part, tensor: Tensor) -> str | None:
    if len(tensor.shape) < 2 or not tensor.count or ".bias" in tensor.name:
        return "bias, norm or other vector"
    if tensor.shape[-1] > MAX_ROW_ELEMENTS:
        return "rows too long"
    if job.loader != "llama.cpp":
        return (
            "small matrix"
            if tensor.count <= _SMALL_ELEMENTS
            else part.match.family.reason_to_keep(tensor, "")
        )
    if lfm2_audio.is_vocoder(part):
        return None
    is_plain = (
        tensor.name.endswith("weight") and len(tensor.shape) < 4 and not _NEVER_QUANTIZED.search(tensor.name)
    )
    # Where the file's maker chose F32 among narrower types, the runtime needs it.
    chosen_wide = tensor.read_dtype == "F32" and part.weights.checkpoint.fields.get(
        "general.file_type", gguf.field(0)
    ) != gguf.field(0)
    return None if is_plain and not chosen_wide else "read only as F32"


def _fields(job: Job, part: Part) -> dict[str, bytes]:
    source = part.weights.checkpoint.fields
    fields = {
        key: value for key, value in source.items() if not key.startswith(("split.", "general.alignment"))
    }
    own: dict[str, str | int] = {}
    if lfm2_audio.is_vocoder(part):
        own |= lfm2_audio.vocoder_fields(part)
    elif job.recipe.arch or "general.architecture" not in fields:
        own["general.architecture"] = _architecture(job, part)
    if not source:
        own["general.name"] = job.model.name.rpartition("/")[2]
    if "config" in part.checkpoint.metadata:
        own["config"] = part.checkpoint.metadata["config"]
    kinds = gguf_library.LlamaFileType
    own["general.file_type"] = (
        kinds.ALL_F32 if job.target.variant == "f32" else kinds[f"MOSTLY_{_type_name(job)}"]
    )
    own["general.quantization_version"] = gguf_library.GGML_QUANT_VERSION
    return fields | {key: gguf.field(value) for key, value in own.items()}


def _architecture(job: Job, part: Part) -> str:
    name = job.recipe.arch or part.match.family.gguf_architecture
    if job.loader == "comfyui" and name not in IMAGE_ARCHITECTURES:
        cause = (
            f"ComfyUI-GGUF refuses the architecture {name}"
            if name
            else f"hubconv knows no GGUF architecture for {part.weights.label}"
        )
        raise HubconvError(
            f"{cause}. If it is a denoiser that ComfyUI detects, label it with --arch and one of: "
            f"{', '.join(IMAGE_ARCHITECTURES)}."
        )
    return name or "diffusion"


def _file_name(job: Job, part: Part) -> str:
    weights = part.weights
    if lfm2_audio.is_vocoder(part):
        words = ["vocoder", job.model.name.rpartition("/")[2]]
    elif weights.stem in STANDARD_STEMS or weights.stem == "transformer":
        words = [job.model.name.rpartition("/")[2], posixpath.basename(weights.folder)]
    else:
        words = [
            posixpath.basename(weights.folder) * (len(job.model.primary_parts) > 1),
            _TYPE_IN_NAME.sub("", weights.stem),
        ]
    words += ["diffusers" * (job.loader == "diffusers"), _type_name(job)]
    return re.sub(r"[^\w.-]+", "-", "-".join(filter(None, words))).lstrip(".") + ".gguf"


def _notes(job: Job, files: list[PlannedFile]) -> list[str]:
    mix = MIXES[job.target.variant]
    misfits: Counter[str] = Counter()
    for spec in (item.specs[0] for file in files for item in file.items if not item.kept):
        wanted = mix.type_for(spec.name)
        if spec.dtype != wanted and spec.dtype == fitting(wanted, spec.shape[-1]):
            misfits[spec.dtype] += 1
    notes = [
        f"{count:,} tensors have rows that are not whole blocks, and fell back to {dtype}."
        for dtype, count in misfits.items()
    ]
    guessed = job.loader != "llama.cpp" and any(part.match.guessed for part in job.model.primary_parts)
    return notes + ["The model was not recognised, so generic rules chose the layers."] * guessed
