"""Tables from the names that transformers saves to those that llama.cpp reads.

A `*` stands for a number. Where llama.cpp's name has one fewer, the numbered tensors are stacked.
"""

import re
from collections.abc import Mapping

Names = Mapping[str, str]
_BLOCK = re.compile(r"(?:enc\.|dec\.)?blk\.[\d*]+\.")
_NUMBER = re.compile(r"(?<=[._])(?:0|[1-9]\d{0,3})(?=\.)")


def weights(modules: Names) -> dict[str, str]:
    """Names the weight of each module. A bias has no place, and so is refused."""
    return {f"{saved}.weight": f"{role}.weight" for saved, role in modules.items()}


def with_biases(modules: Names) -> dict[str, str]:
    """Names the weight of each module, and the bias that it may have."""
    return weights(modules) | {f"{saved}.bias": f"{role}.bias" for saved, role in modules.items()}


def inside(module: str, names: Names, gguf_module: str = "") -> dict[str, str]:
    """Puts a module's name in front of the saved names, and perhaps another in front of llama.cpp's."""
    prefix = f"{gguf_module}." if gguf_module else ""
    return {f"{module}.{saved}": prefix + name for saved, name in names.items()}


def look_up(name: str, names: Names) -> tuple[str, list[int]] | None:
    """Gives llama.cpp's name as the table has it, and the numbers that the saved name has for its stars."""
    numbers = [int(number) for number in _NUMBER.findall(name)]
    for count in range(len(numbers) + 1):
        pattern = _NUMBER.sub("*", name, count=count) if count else name
        if pattern in names:
            return names[pattern], numbers[:count]
    return None


def split_name(name: str) -> tuple[str, str, str]:
    """Gives `blk.0.`, `attn_q` and `.weight` for `blk.0.attn_q.weight`. Its role is the second of them."""
    block = found[0] if (found := _BLOCK.match(name)) else ""
    role = name.removeprefix(block).removesuffix(".weight").removesuffix(".bias")
    return block, role, name.removeprefix(block + role)
