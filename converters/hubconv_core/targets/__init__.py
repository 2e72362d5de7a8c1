"""The registry of targets. It imports nothing heavy, since `--help` and menus are made from it."""

from dataclasses import dataclass

from hubconv_core.errors import UsageError
from hubconv_core.targets.gguf_types import MIXES

LOADERS = ("transformers", "diffusers", "comfyui", "native", "llama.cpp", "modelopt")
_SCALING_LOADERS = ("transformers", "comfyui")


@dataclass(frozen=True)
class Target:
    name: str
    summary: str
    # The module here whose `plan(job)` writes it.
    module: str
    loaders: tuple[str, ...] = LOADERS[:4]
    quantizes: bool = False
    # It stores tensors as they are, so it takes a quantized source too.
    copies: bool = False

    @property
    def variant(self) -> str:
        return self.name.partition(":")[2]

    @property
    def is_gguf(self) -> bool:
        return self.module == "gguf"


def format_of(target: str) -> str:
    """`gguf` for every GGUF type. It names folders and repos."""
    return target.partition(":")[0]


TARGETS = {
    target.name: target
    for target in (
        Target(
            "fp8",
            "8-bit float (E4M3), scaled where the loader applies scales",
            "quantized",
            (*LOADERS[:4], "modelopt"),
            quantizes=True,
        ),
        Target(
            "fp8-e5m2",
            "8-bit float with more range and less precision",
            "quantized",
            ("diffusers", "comfyui", "native"),
            quantizes=True,
        ),
        Target(
            "fp8-plain",
            "Unscaled E4M3 for every tensor with 2+ dimensions and 1024+ elements",
            "fp8_plain",
            quantizes=True,
        ),
        Target(
            "int8",
            "8-bit integers with a scale per row",
            "quantized",
            (*_SCALING_LOADERS, "modelopt"),
            quantizes=True,
        ),
        Target(
            "int8-convrot",
            "INT8 after a Hadamard rotation, for ComfyUI",
            "quantized",
            ("comfyui",),
            quantizes=True,
        ),
        Target(
            "nvfp4",
            "4-bit float with a scale for each 16; also `fp4`",
            "quantized",
            (*_SCALING_LOADERS, "modelopt"),
            quantizes=True,
        ),
        Target(
            "mxfp8",
            "8-bit float with a power of two for each 32",
            "quantized",
            _SCALING_LOADERS,
            quantizes=True,
        ),
        Target("bf16", "16-bit brain float", "cast"),
        Target("fp16", "16-bit float; fails if a value would overflow", "cast"),
        Target("fp32", "32-bit float", "cast"),
        Target("safetensors", "The same tensors, copied or resharded", "copy", copies=True),
        Target(
            "comfy",
            "The same tensors in one file, under the names that ComfyUI detects",
            "copy",
            ("comfyui",),
            copies=True,
        ),
        Target("png", "A picture with one fp16 value in each pixel", "png", ("native",)),
        *(
            Target(
                f"gguf:{name}",
                f"GGUF, {mix.summary}",
                "gguf",
                ("comfyui", "diffusers", "llama.cpp"),
                quantizes=name[0] == "q",
            )
            for name, mix in MIXES.items()
        ),
    )
}


def find_target(name: str) -> Target:
    typed = name.strip().lower()
    key = (
        "gguf:" + (typed[5:].strip().replace("-", "_") or "q8_0")
        if format_of(typed) == "gguf"
        else typed.replace("_", "-")
    )
    if target := TARGETS.get("nvfp4" if key == "fp4" else key):
        return target
    raise UsageError(f"There is no target called {name!r}.", f"The targets are: {', '.join(TARGETS)}.")


def find_loader(name: str) -> str:
    if (loader := name.strip().lower()) in LOADERS:
        return loader
    raise UsageError(f"There is no loader called {name!r}.", f"The loaders are: {', '.join(LOADERS)}.")
