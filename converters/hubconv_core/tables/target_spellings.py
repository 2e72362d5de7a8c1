"""The other spellings of the targets. Each means exactly that target. Keys are squeezed."""

from collections.abc import Iterable

from hubconv_core.tables.ladder import LADDER
from hubconv_core.tables.loaders import LOADERS
from hubconv_core.tables.spelling import squeezed
from hubconv_core.tables.targets import TARGETS, Target

# These add to each scheme's own `aliases`. Letter case and separators never matter.
ALIASES = {
    "fp8": (
        *("fp8-dynamic", "w8a8-fp8", "fp8-scaled", "f8", "float8"),
        *("e4m3", "fp8-e4m3", "fp8-e4m3fn", "float8-e4m3fn"),
    ),
    "fp8-block": ("block-fp8", "fp8-blockwise", "fp8-block-dynamic"),
    "fp8-e5m2": ("e5m2", "float8-e5m2"),
    "int8": ("w8a16",),
    "w8a8": ("w8a8-int8", "int8-w8a8", "int8-dynamic"),
    "w4a16": ("w4a16-int4", "int4-w4a16"),
    "nvfp4": ("nvfp4a16",),
    "mlx:4bit": ("mlx",),
    "bf16": ("bfloat16",),
    "fp16": ("f16", "float16", "half"),
    "fp32": ("f32", "float32"),
    "safetensors": ("safetensor",),
    "comfy": ("comfyui",),
    "gguf:q8_0": ("gguf",),
}
# llama-quantize's other names, such as that of a K type without its size.
_OTHER_TYPE_NAMES = {
    "q3_k": "gguf:q3_k_m",
    "q4_k": "gguf:q4_k_m",
    "q5_k": "gguf:q5_k_m",
    "mxfp4_moe": "gguf:mxfp4",
}
# Other formats have types of these names too, so each means GGUF's only where GGUF is named or implied.
NEED_THEIR_FORMAT = {"mxfp4": TARGETS["gguf:mxfp4"]}
_ALL = {**TARGETS, LADDER.name: LADDER}
_WIDTH_FORMS = ("{}", "{}bit", "{}bits", "q{}", "int{}", "w{}")

OWN_NAMES = {squeezed(name): target for name, target in _ALL.items()}
# The names that give a number of bits and no format, such as `4bit` and `q4`.
WIDTHS = {form.format(bits): bits for bits in (2, 3, 4, 5, 6, 8, 16) for form in _WIDTH_FORMS}


def aliases_of(target: Target) -> tuple[str, ...]:
    return (*target.aliases, *ALIASES.get(target.name, ()))


def _keyed(names: Iterable[str], target: Target) -> dict[str, Target]:
    return dict.fromkeys(map(squeezed, names), target)


def _types_of(format: str) -> dict[str, Target]:
    """Gives a format's targets by what follows the colon, as in `q8_0` or `4bit`."""
    named = {name.partition(":")[2]: name for name in _ALL} | _OTHER_TYPE_NAMES
    return {squeezed(key): _ALL[name] for key, name in named.items() if _ALL[name].format == format}


def _guesses_within(format: str) -> dict[str, Target]:
    """Gives all that may follow a format's prefix: its types, a width, or any name of a float type."""
    (entry,) = (each for each in LOADERS.values() if each.own_format == format)
    usual = {bits: TARGETS[names[0]] for bits, names in entry.by_bits.items()}
    guesses = {
        key: usual[bits] for key, bits in WIDTHS.items() if bits in usual and usual[bits].format == format
    }
    for target in TYPES[format].values():
        for twin in TARGETS.values():
            if (
                twin.scheme
                and not twin.quantizes
                and twin.scheme is target.scheme
                and twin.name == twin.format
            ):
                guesses |= _keyed([twin.name, *aliases_of(twin)], target)
    return guesses | TYPES[format]


def _guesses() -> dict[str, Target]:
    """Gives the spellings that mean one target whatever else the command says."""
    guesses: dict[str, Target] = {}
    for format, within in GUESSES_WITHIN.items():
        bare = [key for key in TYPES[format] if key not in WIDTHS and key not in NEED_THEIR_FORMAT]
        guesses |= {key: TYPES[format][key] for key in bare}
        for key, target in within.items():
            guesses |= _keyed([format + key, key + format], target)
    for target in TARGETS.values():
        guesses |= _keyed(aliases_of(target), target)
    return guesses | OWN_NAMES


_FORMATS = [entry.own_format for entry in LOADERS.values() if entry.own_format]
TYPES = {format: _types_of(format) for format in _FORMATS}
GUESSES_WITHIN = {format: _guesses_within(format) for format in _FORMATS}
GUESSES = _guesses()
