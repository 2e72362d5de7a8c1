"""The answers to "Where will you run it?", and what people call the formats."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hubconv_core.tables.ladder import LADDER
from hubconv_core.tables.targets import COMFY_COPY, PLAIN_COPY, TARGETS, capitalized, format_of


@dataclass(frozen=True, kw_only=True)
class App:
    loader: str
    title: str
    summary: str
    # The formats that a newcomer chooses among, from the best quality to the smallest file.
    usual: tuple[str, ...]
    # The memory to ask about. It is None if a smaller file saves none.
    memory: str | None
    # How much of that memory the weights may take. The rest is for the context and the app itself.
    memory_share: float = 0.8
    # The format that can be fitted to a size.
    fitted_format: str | None = None
    advice: str = ""
    # What a format needs besides the app.
    needs: Mapping[str, str] = field(default_factory=dict)


_GGUF = ("gguf:q8_0", "gguf:q6_k", "gguf:q5_k_m", "gguf:q4_k_m", "gguf:q3_k_m", "gguf:q2_k")
_APPS = (
    App(
        loader="llama.cpp",
        title="Ollama or LM Studio",
        summary="Or llama.cpp, on any computer",
        usual=_GGUF,
        memory="GPU memory, or RAM if it has no GPU",
        fitted_format="gguf",
    ),
    App(
        loader="comfyui",
        title="ComfyUI",
        summary="One file for the models folder",
        usual=("fp8", *_GGUF),
        memory="GPU memory",
        fitted_format="gguf",
        needs={"gguf": "Needs the ComfyUI-GGUF nodes"},
    ),
    App(
        loader="vllm",
        title="vLLM",
        summary="Or SGLang, on a GPU server",
        usual=("fp8", "w8a8", "w4a16"),
        memory="GPU memory",
    ),
    App(
        loader="mlx",
        title="A Mac",
        summary="With MLX or LM Studio",
        usual=("mlx:8bit", "mlx:6bit", "mlx:5bit", "mlx:4bit", "mlx:3bit", "mlx:2bit"),
        memory="The Mac's memory",
        # The GPU shares it with macOS and every other app.
        memory_share=0.6,
        fitted_format="mlx",
    ),
    App(
        loader="transformers",
        title="transformers",
        summary="In Python",
        usual=("bf16", "fp8", "int8", "w4a16"),
        memory=None,
        advice="transformers expands the weights as it loads them, so a smaller file saves no memory.",
    ),
    App(
        loader="diffusers",
        title="diffusers",
        summary="In Python",
        usual=("fp8", *_GGUF),
        memory="GPU memory",
        fitted_format="gguf",
    ),
    App(
        loader="modelopt",
        title="NVIDIA's tools",
        summary="With your calibration file",
        usual=("fp8", "int8", "nvfp4"),
        memory=None,
    ),
    App(
        loader="native",
        title="Its own code",
        summary="The tensors keep their names",
        usual=("bf16", "fp16", "fp8"),
        memory=None,
    ),
)
APPS = {app.loader: app for app in _APPS}

_FORMAT_TITLES = {
    LADDER.name: "GGUF ladder",
    PLAIN_COPY.name: "A plain copy",
    COMFY_COPY.name: "A copy in one file",
}
_QUALITY_BY_BITS = {
    32: "Full quality",
    16: "Full quality",
    8: "Almost no loss",
    6: "Very little loss",
    5: "Little loss",
    4: "Some loss",
    3: "Clear loss",
    2: "Heavy loss",
}


def format_title(target: str, fit: str | None = None) -> str:
    """Names a target for people, as in `GGUF Q4_K_M`, `MLX 4-bit` or `GGUF in 12GB`."""
    if fit:
        return f"{capitalized(format_of(target))} in {fit}"
    return _FORMAT_TITLES.get(target) or capitalized(target).replace(":", " ").replace("bit", "-bit")


def quality_of(target: str) -> str:
    """Says in a word or two what a target's number of bits usually costs."""
    bits = TARGETS[target].bits
    if bits is None:
        return "16-bit values" if TARGETS[target].scheme else "Unchanged"
    return _QUALITY_BY_BITS[bits]
