"""The targets: what `--to` can name. Each is a scheme, a mix of GGUF's schemes, or a copy."""

import re
from dataclasses import dataclass

from hubconv_core.tables.containers import Container
from hubconv_core.tables.mixes import MIXES, Mix
from hubconv_core.tables.schemes import FP16, SCHEMES, Scheme, Scope


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    summary: str
    container: Container
    # What most tensors are stored as. None if they are copied, which works for a quantized source too.
    scheme: Scheme | None = None
    mix: Mix | None = None
    aliases: tuple[str, ...] = ()

    @property
    def quantizes(self) -> bool:
        return self.scheme is not None and self.scheme.quantizes

    @property
    def format(self) -> str:
        return format_of(self.name)

    @property
    def bits(self) -> int | None:
        """Gives the nominal width of most weights. It is None for a copy and for a picture."""
        return bits_in(self.name)

    @property
    def group_sizes(self) -> tuple[int, ...]:
        return self.scheme.group_sizes if self.scheme else ()


def bits_in(name: str) -> int | None:
    """Reads the width from a format's name. It is the first number, as in `w4a16` and `gguf:q5_1`."""
    number = re.search(r"16|32|[1-9]", name)
    return int(number[0]) if number else None


def format_of(target: str) -> str:
    """Gives the name without a type or width: `gguf` for `gguf:q8_0`, and `mlx` for `mlx:4bit`."""
    return target.partition(":")[0]


def label_of(target: str, fit: str | None = None) -> str:
    """Gives the name that folders get. GGUF's types share `gguf`, and `mlx:4bit` has `mlx-4bit` to itself."""
    if TARGETS[target].container is Container.GGUF:
        return format_of(target)
    if fit:
        return f"{format_of(target)}-{fit}"
    return target.replace(":", "-")


def title_of(target: str, fit: str | None) -> str:
    """Names an output for people. One that was fitted has its target's type only by name."""
    return f"{format_of(target)} in {fit}" if fit else target


def capitalized(label: str) -> str:
    """Spells a label as the names of repos do: `FP8`, `GGUF`, `MLX-4bit` or `MLX-4.5bpw`."""
    return label.upper().replace("BIT", "bit").replace("BPW", "bpw").replace("IB", "iB")


def targets_for(scope: Scope) -> list[Target]:
    """Gives the safetensors targets whose scheme is used for those tensors."""
    return [target for target in _SCHEME_TARGETS if target.scheme and target.scheme.scope is scope]


_SCHEME_TARGETS = [
    Target(scheme.name, scheme.summary, Container.SAFETENSORS, scheme, aliases=scheme.aliases)
    for scheme in SCHEMES.values()
    if scheme.scope is not Scope.GGUF_MATRICES
]
PLAIN_COPY = Target("safetensors", "The same tensors, copied or resharded", Container.SAFETENSORS)
COMFY_COPY = Target(
    "comfy", "The same tensors in one file, under the names that ComfyUI detects", Container.SAFETENSORS
)
PICTURE_TARGET = Target("png", "A picture with one fp16 value in each pixel", Container.PNG, FP16)
GGUF_TARGETS = [
    Target(f"gguf:{mix.name}", f"GGUF, {mix.summary}", Container.GGUF, mix.base, mix) for mix in MIXES
]
TARGETS = {
    target.name: target
    for target in (*_SCHEME_TARGETS, PLAIN_COPY, COMFY_COPY, PICTURE_TARGET, *GGUF_TARGETS)
}
