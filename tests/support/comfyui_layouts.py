"""The tensors that ComfyUI builds for each family at full size, as recorded from its own model classes.

A file in `FOLDER` is called FAMILY.txt or FAMILY--VARIANT.txt, and has lines such as:

    blocks.{0-29}.ffn.0.weight 8960x1536 linear measured +bias

`linear` marks the weight of a layer whose scales ComfyUI applies, `measured` one whose width its detection
reads, and `+bias` a layer that has a bias. A line that starts with @ gives a key of the file's metadata.
"""

import itertools
import json
import math
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "converters/loaders/comfyui/layouts"
NAMES = sorted(path.stem for path in FOLDER.glob("*.txt"))


@dataclass(frozen=True)
class Layout:
    family: str
    shapes: dict[str, tuple[int, ...]]
    linear: frozenset[str]
    measured: frozenset[str]
    metadata: dict[str, str]

    @property
    def patterns(self):
        return set(map(pattern_of, self.shapes))


def pattern_of(name):
    """Puts {} for each number between dots, so that models of different depths can be compared."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "{}", name)


def names_of(family):
    """Lists the recorded layouts of one family."""
    return [name for name in NAMES if name.partition("--")[0] == family]


@cache
def layout(name):
    shapes, metadata = {}, {}
    flagged = {"linear": set(), "measured": set(), "+bias": set()}
    for line in (FOLDER / f"{name}.txt").read_text().splitlines():
        if line.startswith("#"):
            continue
        if line.startswith("@"):
            key, value = line.removeprefix("@").split(" ", 1)
            metadata[key] = value
            continue
        pattern, sizes, *flags = line.split()
        shape = () if sizes == "scalar" else tuple(map(int, sizes.split("x")))
        for tensor in _expanded(pattern):
            shapes[tensor] = shape
            if "+bias" in flags:
                shapes[tensor.removesuffix("weight") + "bias"] = shape[:1]
            for flag in flags:
                flagged[flag].add(tensor)
    family = name.partition("--")[0]
    return Layout(family, shapes, frozenset(flagged["linear"]), frozenset(flagged["measured"]), metadata)


def save_sparse(path, shapes, prefix="", metadata=None):
    """Writes a bf16 safetensors file of full size that is only a header and a hole, and so can be planned."""
    header = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, shape in shapes.items():
        start = end
        end += 2 * math.prod(shape)
        header[prefix + name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return path


def _expanded(pattern):
    """Gives `a.0.b`, `a.1.b` and `a.5.b` for `a.{0-1,5}.b`."""
    pieces = re.split(r"[{}]", pattern)
    choices = [_numbers(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
    return map("".join, itertools.product(*choices))


def _numbers(ranges):
    numbers = []
    for each in ranges.split(","):
        first, _, last = each.partition("-")
        numbers += map(str, range(int(first), int(last or first) + 1))
    return numbers
