"""`gguf:TYPE`: one file for each denoiser, language model or part of a release."""

import hashlib
import posixpath
import re
from collections.abc import Iterator

import gguf as gguf_library
import numpy as np

from hubconv_core.errors import HubconvError, UsageError, some_of
from hubconv_core.formats import gguf
from hubconv_core.llama_cpp.imatrix import read_imatrix
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item, Output, PlannedFile, describe_types
from hubconv_core.source.model import Part
from hubconv_core.source.weight_sets import STANDARD_STEMS
from hubconv_core.targets.gguf_layers import Layers
from hubconv_core.targets.gguf_types import IMAGE_ARCHITECTURES, MIXES
from hubconv_core.targets.job import Job
from hubconv_core.targets.linear import check_coverage
from hubconv_core.targets.packaging import check_fits_output, hints_for, shards_of, side_files

_MAX_NAME_BYTES = {"llama.cpp": 63, "comfyui": 127, "diffusers": 1000}
_MAX_SHARDS = 10_000
_TYPE_IN_NAME = re.compile(r"[-_.](i?q\d\w*|b?f16|f32|fp16|fp32)$", re.IGNORECASE)


def plan(job: Job) -> Output:
    if job.recipe.max_shard_size and (job.loader != "llama.cpp" or job.recipe.file_name):
        raise UsageError(
            "Only llama.cpp reads a split GGUF, and only from a folder.",
            Phrase("Leave --max-shard-size out."),
        )
    parts = job.model.primary_parts
    job.check_globs(parts)
    imatrix = read_imatrix(job.recipe.imatrix) if job.recipe.imatrix else None
    if imatrix and not any(name in imatrix.entries for name in parts[0].checkpoint.tensors):
        raise HubconvError(
            f"{imatrix.name} names no tensor of {job.model.name}.", "Run llama-imatrix on this model."
        )
    files, notes = list[PlannedFile](), list(job.model.notes)
    for part in parts:
        layers = Layers(job, part, imatrix if part is parts[0] else None)
        files += _files(job, part, layers.items)
        notes += [f"{part.role}: {note}" if len(parts) > 1 and part.role else note for note in layers.notes]
    if job.loader != "llama.cpp" and any(part.match.guessed for part in parts):
        notes.append("The model was not recognised, so generic rules chose the layers.")
    if (
        imatrix
        and MIXES[job.target.variant].base in ("F32", "F16", "BF16", "Q8_0")
        and not job.recipe.tensor_types
    ):
        notes.append(f"{_type_name(job)} has no scale to search, so the importance matrix changed nothing.")
    check_fits_output(job, files)
    stored = [item.specs[0] for file in files for item in file.items]
    bits = 8 * sum(spec.size for spec in stored) / max(sum(spec.count for spec in stored), 1)
    hints = {**hints_for(job), "bits_per_weight": f"{bits:.2f}"}
    if parts[0].role:
        hints["roles"] = ",".join(part.role for part in parts)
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
        notes=list(dict.fromkeys(notes)),
        model_keys=_hash_of_keys(parts),
    )


def _hash_of_keys(parts: list[Part]) -> str:
    total = hashlib.sha256()
    for part in parts:
        for key, value in part.checkpoint.fields.items():
            total.update(key.encode() + value)
    return total.hexdigest()


def _type_name(job: Job) -> str:
    return job.target.variant.upper()


def _from_gguf(part: Part) -> bool:
    return part.weights.format == "gguf"


def _files(job: Job, part: Part, items: list[Item]) -> Iterator[PlannedFile]:
    if job.loader != "llama.cpp":
        check_coverage(job, part, items)
    if not items:
        raise HubconvError(
            f"No tensor of {part.weights.label} is left.", Phrase("Check the source and --exclude.")
        )
    limit = _MAX_NAME_BYTES[job.loader]
    if too_long := [item.tensor.name for item in items if len(item.tensor.name.encode()) > limit]:
        raise HubconvError(
            f"{job.loader} rejects a GGUF with names over {limit} bytes, such as {some_of(too_long)}.",
            Phrase("Leave them out with --exclude, or rename them."),
        )
    fields, path = header_fields(job, part), job.recipe.file_name or _file_name(job, part)
    # The audio encoder and the vocoder have loaders of their own, which read one file.
    limit_in_bytes = None if part.role in ("mmproj", "vocoder") else job.recipe.max_shard_size
    shards = shards_of(
        items,
        limit_in_bytes,
        len(gguf.header(fields, [item.specs[0] for item in items])) if limit_in_bytes else 0,
    )
    if len(shards) > _MAX_SHARDS:
        raise UsageError(f"That makes over {_MAX_SHARDS:,} files.", Phrase("Raise --max-shard-size."))
    for number, shard in enumerate(shards):
        own_fields, own_path, stored = fields, path, [item.specs[0] for item in shard]
        if len(shards) > 1:
            split: dict[str, gguf.Value] = {
                "split.no": np.uint16(number),
                "split.count": np.uint16(len(shards)),
                "split.tensors.count": np.int32(len(items)),
            }
            own_fields = ({} if number else fields) | gguf.fields_of(split)
            own_path = f"{path.removesuffix('.gguf')}-{number + 1:05}-of-{len(shards):05}.gguf"
        layout = [spec for item in shard for spec in item.specs]
        yield PlannedFile(
            own_path,
            gguf.header(own_fields, stored),
            shard,
            layout,
            part.label,
            f"GGUF, {describe_types(stored)}",
        )


def header_fields(job: Job, part: Part) -> dict[str, bytes]:
    source = part.checkpoint.fields or part.weights.checkpoint.fields
    fields = {
        key: value for key, value in source.items() if not key.startswith(("split.", "general.alignment"))
    }
    own: dict[str, gguf.Value] = {}
    if job.recipe.arch and job.loader == "llama.cpp":
        raise UsageError(
            Phrase("--arch labels a denoiser."), "A model for llama.cpp names its own, so leave it out."
        )
    if job.recipe.arch or "general.architecture" not in fields:
        own["general.architecture"] = _architecture(job, part)
    if job.model.suffix or not _from_gguf(part):
        own["general.name"] = job.model.name.rpartition("/")[2] + job.model.suffix
    if "config" in part.checkpoint.metadata:
        own["config"] = part.checkpoint.metadata["config"]
    kinds = gguf_library.LlamaFileType
    own["general.file_type"] = int(
        kinds.ALL_F32 if job.target.variant == "f32" else kinds[f"MOSTLY_{_type_name(job)}"]
    )
    own["general.quantization_version"] = gguf_library.GGML_QUANT_VERSION
    return fields | gguf.fields_of(own)


def _architecture(job: Job, part: Part) -> str:
    name = job.recipe.arch or part.match.family.gguf_architecture
    if job.loader == "comfyui" and name not in IMAGE_ARCHITECTURES:
        cause = (
            f"ComfyUI-GGUF refuses the architecture {name}"
            if name
            else f"hubconv knows no GGUF architecture for {part.weights.label}"
        )
        raise HubconvError(
            f"{cause}.",
            Phrase(
                "If it is a denoiser that ComfyUI detects, label it with --arch and one of: {}.",
                ", ".join(IMAGE_ARCHITECTURES),
            ),
        )
    return name or "diffusion"


def _file_name(job: Job, part: Part) -> str:
    weights = part.weights
    if part.role:
        words = [part.role * (part.role != "backbone"), job.model.name.rpartition("/")[2]]
    elif weights.stem in STANDARD_STEMS or weights.stem == "transformer":
        words = [job.model.name.rpartition("/")[2], posixpath.basename(weights.folder)]
    else:
        words = [
            posixpath.basename(weights.folder) * (len(job.model.primary_parts) > 1),
            _TYPE_IN_NAME.sub("", weights.stem),
        ]
    words += [job.model.suffix.removeprefix("-"), "diffusers" * (job.loader == "diffusers"), _type_name(job)]
    return re.sub(r"[^\w.-]+", "-", "-".join(filter(None, words))).lstrip(".") + ".gguf"
