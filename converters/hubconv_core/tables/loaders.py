"""The table of loaders. A loader is a program that reads weights, and each has a module in `loaders/`."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from hubconv_core.tables.schemes import MLX_SCHEMES
from hubconv_core.tables.targets import Target


class SourceForm(Enum):
    """A form in which a repo holds a model. Many have both a diffusers pipeline and a file in their root."""

    PIPELINE = auto()
    SINGLE_FILE = auto()


@dataclass(frozen=True, kw_only=True)
class LoaderEntry:
    name: str
    # What people call it.
    title: str
    summary: str
    # Where its outputs run. `inspect` lists its targets under this heading.
    place: str
    # Other names for it, and the programs that read the same files.
    aliases: tuple[str, ...] = ()
    # The targets to recommend, the best first. `inspect` marks the first that the model supports.
    picks: tuple[str, ...]
    # What a bare width such as `4bit` may mean for it, the usual one first.
    by_bits: Mapping[int, tuple[str, ...]]
    # The format that is its own, as in `gguf:f16`. With this loader, a guessed name needs no such prefix.
    own_format: str | None = None
    # The form to convert where a repo has both. None takes the pipeline, but asks if there are several files.
    prefers: SourceForm | None = None
    # Whether it reads only calibrated models. A calibration then makes it the default.
    needs_calibration: bool = False
    # Whether asking for it takes the tensors as they are: unchecked, and an adapter without its base.
    takes_any_tensors: bool = False

    @property
    def module(self) -> str:
        return self.name.replace(".", "_")


@dataclass(frozen=True, kw_only=True)
class App:
    """A program with several loaders in it, so that the target decides which one is meant."""

    name: str
    title: str
    summary: str
    loaders: tuple[str, ...]
    aliases: tuple[str, ...] = ()


GGUF_BY_BITS: dict[int, tuple[str, ...]] = {
    2: ("gguf:q2_k",),
    3: ("gguf:q3_k_m",),
    4: ("gguf:q4_k_m",),
    5: ("gguf:q5_k_m",),
    6: ("gguf:q6_k",),
    8: ("gguf:q8_0",),
    16: ("gguf:f16",),
}

_ENTRIES = (
    LoaderEntry(
        name="transformers",
        title="transformers",
        summary="A folder for transformers' `from_pretrained`",
        place="Python, with transformers",
        aliases=("hf", "huggingface", "sentence-transformers"),
        picks=("fp8", "int8", "bf16"),
        by_bits={4: ("w4a16",), 8: ("fp8", "int8"), 16: ("bf16", "fp16")},
    ),
    LoaderEntry(
        name="vllm",
        title="vLLM",
        summary="A folder for `vllm serve`, which SGLang reads too in most formats",
        place="Servers, with vLLM",
        aliases=("sglang",),
        picks=("fp8", "w8a8", "w4a16", "bf16"),
        by_bits={4: ("w4a16",), 8: ("fp8", "w8a8"), 16: ("bf16", "fp16")},
    ),
    LoaderEntry(
        name="diffusers",
        title="diffusers",
        summary="A pipeline, a component or a GGUF for diffusers",
        place="Python, with diffusers",
        picks=("fp8", "gguf:q8_0", "bf16"),
        by_bits={**GGUF_BY_BITS, 8: ("fp8", "gguf:q8_0"), 16: ("bf16", "fp16")},
        prefers=SourceForm.PIPELINE,
    ),
    LoaderEntry(
        name="comfyui",
        title="ComfyUI",
        summary="One file for each denoiser or text encoder",
        place="ComfyUI",
        aliases=("comfy", "comfyui-gguf"),
        picks=("fp8", "gguf:q8_0", "fp16"),
        by_bits={**GGUF_BY_BITS, 4: ("nvfp4", "gguf:q4_k_m"), 8: ("fp8", "gguf:q8_0"), 16: ("bf16", "fp16")},
        prefers=SourceForm.SINGLE_FILE,
    ),
    LoaderEntry(
        name="native",
        title="its own code",
        summary="The source's own names, for the model's own code",
        place="The model's own code",
        picks=("bf16",),
        by_bits={8: ("fp8",), 16: ("bf16", "fp16")},
        prefers=SourceForm.SINGLE_FILE,
        takes_any_tensors=True,
    ),
    LoaderEntry(
        name="llama.cpp",
        title="llama.cpp",
        summary="GGUF for llama.cpp and the apps built on it, such as Ollama",
        place="Any computer, with llama.cpp, Ollama or LM Studio",
        aliases=("ollama", "llama-server", "llama-cli", "llama-cpp-python", "llamafile", "koboldcpp", "jan"),
        picks=("gguf:q4_k_m", "gguf:q8_0", "gguf:f16"),
        by_bits=GGUF_BY_BITS,
        own_format="gguf",
    ),
    LoaderEntry(
        name="mlx",
        title="MLX",
        summary="A folder for mlx-lm, mlx-vlm and LM Studio on a Mac",
        place="Macs, with MLX or LM Studio",
        aliases=("mlx-lm", "mlx-vlm"),
        picks=("mlx:4bit", "mlx:8bit", "bf16"),
        by_bits={bits: (scheme.name,) for bits, scheme in MLX_SCHEMES.items()} | {16: ("bf16", "fp16")},
        own_format="mlx",
    ),
    LoaderEntry(
        name="modelopt",
        title="modelopt",
        summary="A calibrated model in NVIDIA Model-Optimizer's layout",
        place="NVIDIA's tools",
        aliases=("model-optimizer",),
        picks=("fp8",),
        by_bits={4: ("nvfp4",), 8: ("fp8", "int8")},
        needs_calibration=True,
    ),
)
LOADERS = {entry.name: entry for entry in _ENTRIES}
LOADER_OF_ANY_TENSORS = next(entry.name for entry in _ENTRIES if entry.takes_any_tensors)

_LM_STUDIO = App(
    name="lmstudio",
    title="LM Studio",
    summary="llama.cpp for a GGUF target, and mlx for any other",
    loaders=("llama.cpp", "mlx"),
    aliases=("lms",),
)
APPS = {_LM_STUDIO.name: _LM_STUDIO}
# All that `--for` can name.
PROGRAMS: list[LoaderEntry | App] = [*LOADERS.values(), *APPS.values()]
# The loaders that a message offers when it knows nothing of the model: for servers, any computer and Macs.
USUAL_LOADERS = tuple(LOADERS[name] for name in ("vllm", "llama.cpp", "mlx"))


def entries_of(name: str | None) -> list[LoaderEntry]:
    """Lists the loaders that a value of `--for` stands for: none, one, or all that an app has."""
    if name is None:
        return []
    if name in APPS:
        return [LOADERS[each] for each in APPS[name].loaders]
    return [LOADERS[name]]


def loader_for(name: str | None, target: Target) -> str | None:
    """Gives the loader that a value of `--for` means for this target. An app's last one takes the rest."""
    entries = entries_of(name)
    for entry in entries:
        if entry.own_format == target.format:
            return entry.name
    return entries[-1].name if entries else None
