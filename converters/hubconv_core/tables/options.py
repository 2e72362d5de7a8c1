"""The table of options, in groups. Each option of `hubconv convert` is declared here, once.

The command line, validation, jobs files, the receipt, the card's command and the reference derive from it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from hubconv_core.errors import UsageError
from hubconv_core.phrases import Phrase
from hubconv_core.tables.containers import Container
from hubconv_core.tables.fit import FITTED, tidy_sizes
from hubconv_core.tables.loader_names import find_loader
from hubconv_core.tables.lora_syntax import split_lora
from hubconv_core.tables.option import Kind, declare
from hubconv_core.tables.schemes import FP8, FP8_BLOCK, GGUF_SCHEMES
from hubconv_core.tables.targets import Target

# A given file is an address in a request, a blob for the planner, and a name with a hash in the receipt.
File = TypeVar("File")
# The values of `--imatrix` that are no files.
MEASURE_NOW = "auto"
NO_IMATRIX = "none"


def split_tensor_type(text: str) -> tuple[str, str]:
    """Splits `GLOB=TYPE`, and gives the type in upper case."""
    glob, _, dtype = text.rpartition("=")
    dtype = dtype.strip().upper()
    if not glob.strip() or dtype not in GGUF_SCHEMES:
        raise UsageError(Phrase("--tensor-type takes GLOB=TYPE, with one of: {}.", ", ".join(GGUF_SCHEMES)))
    return glob.strip(), dtype


def _tidy_loras(loras: tuple[str, ...]) -> tuple[str, ...]:
    for lora in loras:
        split_lora(lora)
    return tuple(lora.strip() for lora in loras)


def _tidy_repo_path(path: str) -> str:
    return path.replace("\\", "/").removeprefix("./").strip("/")


def _tidy_globs(globs: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted({glob.strip() for glob in globs}))


def _tidy_tensor_types(entries: tuple[str, ...]) -> tuple[str, ...]:
    return tuple("=".join(split_tensor_type(entry)) for entry in entries)


def _is_gguf(target: Target) -> bool:
    return target.container is Container.GGUF


def _can_be_fitted(target: Target) -> bool:
    return target.format in FITTED


def _uses_importance(target: Target) -> bool:
    return _is_gguf(target) or (target.scheme is not None and target.scheme.uses_importance)


def _has_group_sizes(target: Target) -> bool:
    return bool(target.group_sizes)


def _scales_inputs_as_it_runs(target: Target) -> bool:
    return target.scheme in (FP8, FP8_BLOCK)


def _takes_input_scales(target: Target) -> bool:
    return target.scheme is not None and target.scheme.calibrated_as is not None


def _has_optional_search(target: Target) -> bool:
    return target.scheme is not None and target.scheme.has_optional_search


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """What to write, and where."""

    to: tuple[str, ...] = declare(
        Kind.TEXTS,
        "The format to write. Repeat it, or use commas, for several from one read.",
        metavar="TARGET",
        is_required=True,
    )
    output: Path | None = declare(
        Kind.LOCAL_PATH,
        "A folder, or one weights file. {name} is the model's name. Default: ./NAME-TARGET.",
        metavar="PATH",
        short_flag="-o",
    )


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Which model to take from the source, and what to add to it."""

    source: str = declare(
        Kind.PLACE,
        "org/model, org/model@rev, org/model:Q8_0, a Hub URL, hf://... or a local path.",
        is_positional=True,
    )
    loader: str | None = declare(
        Kind.TEXT,
        "The program that will load the result. The default follows from the source.",
        metavar="LOADER",
        tidy=find_loader,
    )
    revision: str | None = declare(Kind.TEXT, "Branch, tag or commit of a Hub source.", metavar="REV")
    file: str | None = declare(
        Kind.TEXT, "The weights file to take from the source.", metavar="PATH", tidy=_tidy_repo_path
    )
    component: str | None = declare(
        Kind.TEXT,
        "The folder to take from the source, a part of an all-in-one file such as vae, or a vision model's "
        "backbone or mmproj.",
        metavar="NAME",
        tidy=_tidy_repo_path,
    )
    family: str | None = declare(
        Kind.PLACE, "Use these layer rules in place of the detected ones.", metavar="NAME|FILE"
    )
    onto: str | None = declare(
        Kind.PLACE,
        "Fill in what a fine-tune lacks from this base. For diffusers, it also gives the config and layout.",
        metavar="BASE",
    )
    lora: tuple[str, ...] = declare(
        Kind.PLACES,
        "Bake in a LoRA. Repeat it for several. COMPONENT chooses among denoisers, as in transformer_2.",
        metavar="SOURCE[:STRENGTH][:COMPONENT]",
        most=32,
        tidy=_tidy_loras,
    )
    skip_unmatched: bool = declare(Kind.FLAG, "Skip the keys of a LoRA that match no weight, and list them.")


@dataclass(frozen=True, kw_only=True)
class Recipe(Generic[File]):
    """How the weights are converted. These change an output's bytes, so the receipt records them."""

    fit: tuple[str, ...] = declare(
        Kind.TEXTS,
        "With --to gguf or mlx: the best model of at most this size, such as 12GB or 4.5bpw. Repeat it, or "
        "use commas, for several.",
        metavar="SIZE",
        tidy=tidy_sizes,
        concerns=_can_be_fitted,
        # It makes another output, as another target does.
        makes_another_result=False,
    )
    keep: tuple[str, ...] = declare(
        Kind.TEXTS, "Leave these tensors as they are.", metavar="GLOB", tidy=_tidy_globs
    )
    exclude: tuple[str, ...] = declare(
        Kind.TEXTS, "Leave these tensors out, unread.", metavar="GLOB", tidy=_tidy_globs
    )
    tensor_type: tuple[str, ...] = declare(
        Kind.TEXTS,
        "A GGUF type for these tensors. The last match wins.",
        metavar="GLOB=TYPE",
        tidy=_tidy_tensor_types,
        concerns=_is_gguf,
    )
    arch: str | None = declare(
        Kind.TEXT,
        "The GGUF architecture of an unknown denoiser.",
        metavar="NAME",
        tidy=str.lower,
        concerns=_is_gguf,
    )
    imatrix: File | None = declare(
        Kind.GIVEN_FILE,
        "An importance matrix, or `auto` to measure one now. Default: `auto` for --fit, and else `none`.",
        metavar="FILE|auto|none",
        concerns=_uses_importance,
    )
    calibration: File | None = declare(
        Kind.GIVEN_FILE,
        "A file from `hubconv calibrate`, to quantize activations too.",
        metavar="FILE",
        concerns=_takes_input_scales,
    )
    max_shard_size: int | None = declare(
        Kind.SIZE,
        "The largest shard, such as 2GB or 500MiB. Default: 5GB for safetensors, and no split for GGUF.",
        metavar="SIZE",
        makes_another_result=False,
    )
    scale_search: bool | None = declare(
        Kind.SWITCH,
        "Choose the scale of each 4-bit or MLX group by its error. Default: on, except for modelopt.",
        concerns=_has_optional_search,
    )
    group_size: int | None = declare(
        Kind.COUNT,
        "How many weights share a scale: 32, 64 or 128. Default: 128, or 64 for MLX, or less to fit.",
        metavar="N",
        choices=(32, 64, 128),
        concerns=_has_group_sizes,
    )
    weights_only: bool = declare(
        Kind.FLAG, "Leave a text generator's activations in 16 bits.", concerns=_scales_inputs_as_it_runs
    )


@dataclass(frozen=True, kw_only=True)
class MeasuringOptions:
    """What a language model is run on, and where."""

    text: str | None = declare(
        Kind.GIVEN_FILE,
        "The UTF-8 text to run the model on: a path, or a file on the Hub. Default: hubconv's own.",
        metavar="FILE",
    )
    device: str | None = declare(
        Kind.TEXT,
        "Where the model runs: cpu, cuda, cuda:1 or mps. Default: a GPU, if there is one.",
        metavar="NAME",
        tidy=str.lower,
    )


@dataclass(frozen=True, kw_only=True)
class ImatrixOptions:
    """Where `hubconv imatrix` writes."""

    output: Path | None = declare(
        Kind.LOCAL_PATH, "The file to write. Default: ./NAME-imatrix.gguf.", metavar="FILE", short_flag="-o"
    )
    overwrite: bool = declare(Kind.FLAG, "Replace a file that is in the way.")


@dataclass(frozen=True, kw_only=True)
class EvaluatingOptions:
    """Whether the result's quality is measured."""

    evaluate: bool = declare(
        Kind.FLAG, "Run each output and the original, and give their KL and top-token agreement."
    )


@dataclass(frozen=True, kw_only=True)
class PublishingOptions:
    """Where on the Hub a result goes, and whether anything may be written or replaced."""

    push: bool = declare(Kind.FLAG, "Publish to a repo of yours on the Hub.")
    pr: bool = declare(Kind.FLAG, "Open a pull request on the source, or on --repo.")
    repo: str | None = declare(
        Kind.TEXT, "The repo to publish to, such as acme/{name}-GGUF. Default: YOU/NAME-TARGET.", metavar="ID"
    )
    private: bool = declare(Kind.FLAG, "Make the repo private.")
    public: bool = declare(Kind.FLAG, "Make the repo public, even if the source is private or gated.")
    gated: bool = declare(Kind.FLAG, "Make the repo public, with downloads that you approve.")
    overwrite: bool = declare(Kind.FLAG, "Always do the work, and replace files that are in the way.")
    dry_run: bool = declare(Kind.FLAG, "Print the plan, with exact sizes, reading only headers.")


@dataclass(frozen=True, kw_only=True)
class WaitingOptions:
    """How the Hub's failures are met."""

    patience: int | None = declare(
        Kind.DURATION,
        "How long to wait out an outage of the Hub, such as 90s or 2h. Default: HUBCONV_PATIENCE, or 15m.",
        metavar="TIME",
    )


@dataclass(frozen=True, kw_only=True)
class RunningOptions:
    """How the work is done. These change no output."""

    threads: int | None = declare(
        Kind.COUNT, "The number of workers. Default: all cores.", metavar="N", most=256
    )
    max_scratch: int | None = declare(
        Kind.SIZE,
        "The most disk space to use when publishing without --output. Default: all that is free.",
        metavar="SIZE",
    )
    ray: str | None = declare(
        Kind.TEXT,
        "Hand the shards to the workers of this Ray cluster, or of a `local` one.",
        metavar="ADDRESS",
    )


# In the order that `--help` and the reference show them.
CONVERT_GROUPS = (
    OutputOptions,
    SourceOptions,
    Recipe,
    EvaluatingOptions,
    MeasuringOptions,
    PublishingOptions,
    WaitingOptions,
    RunningOptions,
)
