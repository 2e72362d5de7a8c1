"""The table of schemes. A scheme is a number format, such as NVFP4 or GGUF's Q4_K."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto


class Scope(Enum):
    """Which of a model's tensors a scheme is used for."""

    LINEAR_WEIGHTS = auto()
    LARGE_TENSORS = auto()
    ALL_FLOATS = auto()
    # It is no target by itself. The mixes in `mixes.py` use it.
    GGUF_MATRICES = auto()


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """How far `verify` lets a single number be from its source."""

    # Half a step, as a share of the value, and half the smallest step.
    relative: float
    smallest: float
    # Larger values are clamped to this.
    largest: float = math.inf
    # The rest apply under scales. First, the relative error that a whole tensor may have.
    most_error: float | None = None
    # How many times `largest` a scaled value may be, and still count as clamped on purpose.
    most_clamped: float = 1.001
    # Below this, a scale is as small as its type allows, or so near that its steps are coarse.
    least_scale: float = 2.0**-125


@dataclass(frozen=True)
class BlockBounds:
    """Where a GGUF block keeps its codes, and how far `verify` lets a value in it be from its source."""

    bits: int
    # The bytes of a block that hold its codes. The others hold scales.
    codes: range
    # The most that a value may be off, as a share of the block's largest magnitude.
    most_error: float
    # Filling the codes with these bytes puts them at the two ends of their range.
    ends: tuple[int, int] = (0x00, 0xFF)


@dataclass(frozen=True)
class LevelBounds(BlockBounds):
    """The same, for 4-bit codes whose levels are unevenly spaced. `gguf.quants` lists the levels."""


@dataclass(frozen=True)
class GridBounds:
    """How far `verify` lets a GGUF block be from its source, if a code stands for several values' sizes."""

    # The most that a block may be off, as a share of its norm. No size is 0, so a sparse block is far off.
    most_error: float
    # How many of every eight values may have the wrong sign, where the eighth sign is implied.
    wrong_signs: int = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class Scheme:
    name: str
    summary: str = ""
    scope: Scope
    # The type of its codes, under its safetensors or GGUF name.
    dtype: str
    torch_name: str = ""
    tolerance: Rounding | BlockBounds | GridBounds
    # What applies instead under an importance matrix, if its search may then go further.
    weighted_tolerance: Rounding | None = None
    quantizes: bool = True
    # The module in `schemes/` with its encoder. Its `codes_of` decodes a layer that has scales beside it.
    scaled_in: str | None = None
    # Whether its codes mean nothing without such scales.
    needs_scales: bool = False
    # How many neighbours in a row share a scale. A row must be whole blocks.
    block: int = 1
    # What `--group-size` may be. The default is the first that divides the model's rows.
    group_sizes: tuple[int, ...] = ()
    # In a GGUF, what a tensor gets whose rows are not whole blocks.
    fallback: "Scheme | None" = None
    uses_importance: bool = False
    # Whether it is so coarse that a layer is ruined without an importance matrix.
    needs_importance: bool = False
    # Whether `--scale-search` applies.
    has_optional_search: bool = False
    # Its name in a calibration file, if it can take input scales.
    calibrated_as: str | None = None
    # Its name in the `comfy_quant` marker beside a layer.
    marker: str | None = None
    aliases: tuple[str, ...] = ()

    def fitting(self, columns: int) -> "Scheme":
        """Gives this scheme, or the first of its fallbacks whose blocks divide a row."""
        if columns % self.block and self.fallback:
            return self.fallback.fitting(columns)
        return self


_E4M3 = Rounding(relative=2.0**-4, smallest=2.0**-10, largest=448.0, most_error=0.1)
# A searched scale may clamp its block's peak, and so may one that rounds to a subnormal.
_E2M1 = Rounding(
    relative=0.25, smallest=0.251, largest=6.0, most_error=0.3, most_clamped=2, least_scale=2.0**-5
)

FP8 = Scheme(
    name="fp8",
    summary="8-bit float (E4M3), scaled where the loader applies scales",
    scope=Scope.LINEAR_WEIGHTS,
    dtype="F8_E4M3",
    torch_name="float8_e4m3fn",
    tolerance=_E4M3,
    scaled_in="fp8",
    uses_importance=True,
    calibrated_as="fp8",
    marker="float8_e4m3fn",
)
FP8_E5M2 = Scheme(
    name="fp8-e5m2",
    summary="8-bit float with more range and less precision",
    scope=Scope.LINEAR_WEIGHTS,
    dtype="F8_E5M2",
    torch_name="float8_e5m2",
    tolerance=Rounding(relative=2.0**-3, smallest=2.0**-17, largest=57344.0, most_error=0.15),
    scaled_in="fp8",
    marker="float8_e5m2",
)
FP8_PLAIN = Scheme(
    name="fp8-plain",
    summary="Unscaled E4M3 for every tensor with 2+ dimensions and 1024+ elements",
    scope=Scope.LARGE_TENSORS,
    dtype="F8_E4M3",
    torch_name="float8_e4m3fn",
    tolerance=_E4M3,
)
INT8 = Scheme(
    name="int8",
    summary="8-bit integers with a scale per row",
    scope=Scope.LINEAR_WEIGHTS,
    dtype="I8",
    tolerance=Rounding(relative=0.0, smallest=0.501, largest=127.0),
    scaled_in="int8",
    needs_scales=True,
    uses_importance=True,
    calibrated_as="int8",
    marker="int8_tensorwise",
)
INT8_CONVROT = replace(
    INT8,
    name="int8-convrot",
    summary="INT8 after a Hadamard rotation, for ComfyUI",
    uses_importance=False,
    calibrated_as=None,
)
NVFP4 = Scheme(
    name="nvfp4",
    summary="4-bit float with a scale for each 16; also `fp4`",
    scope=Scope.LINEAR_WEIGHTS,
    dtype="F4",
    tolerance=_E2M1,
    # It gives up a block's peak for the columns that matter. Two steps take a subnormal scale from 3.5 to 1.
    weighted_tolerance=replace(_E2M1, most_error=0.75, most_clamped=3.501),
    scaled_in="nvfp4",
    needs_scales=True,
    block=16,
    uses_importance=True,
    has_optional_search=True,
    calibrated_as="fp4",
    marker="nvfp4",
    aliases=("fp4",),
)
MXFP8 = Scheme(
    name="mxfp8",
    summary="8-bit float with a power of two for each 32",
    scope=Scope.LINEAR_WEIGHTS,
    dtype="F8_E4M3",
    tolerance=_E4M3,
    scaled_in="mxfp8",
    needs_scales=True,
    block=32,
    marker="mxfp8",
)
W4A8 = Scheme(
    name="w4a8",
    summary="4-bit codes that expand to INT8, after a Hadamard rotation, for ComfyUI",
    scope=Scope.LINEAR_WEIGHTS,
    dtype="I8",
    # A value may be as far as its nearest level is. The largest of a row may be above every level.
    tolerance=Rounding(relative=0.0, smallest=0.01, largest=127.0, most_error=0.3),
    scaled_in="w4a8",
    needs_scales=True,
    block=16,
    marker="asym_w4a8_int8",
)
W4A16 = Scheme(
    name="w4a16",
    summary="4-bit integers with a scale for each group of 32 to 128; also `int4`",
    scope=Scope.LINEAR_WEIGHTS,
    dtype="I32",
    # A searched scale may clamp its group's peak.
    tolerance=Rounding(relative=0.0, smallest=0.501, largest=8.0, most_clamped=1.501),
    needs_scales=True,
    block=32,
    group_sizes=(128, 64, 32),
    uses_importance=True,
    has_optional_search=True,
    aliases=("int4",),
)
W8A8 = Scheme(
    name="w8a8",
    summary="8-bit integers with a scale per row, and activations in INT8 too",
    scope=Scope.LINEAR_WEIGHTS,
    dtype="I8",
    tolerance=INT8.tolerance,
    scaled_in="int8",
    needs_scales=True,
    uses_importance=True,
)
FP8_BLOCK = Scheme(
    name="fp8-block",
    summary="8-bit float (E4M3) with a scale for each 128 x 128 block",
    scope=Scope.LINEAR_WEIGHTS,
    dtype="F8_E4M3",
    tolerance=_E4M3,
    scaled_in="fp8",
    needs_scales=True,
    block=128,
    uses_importance=True,
)


def _mlx(bits: int) -> Scheme:
    largest = 2**bits - 1
    # The search may move each end of a group's range inwards by this share of it.
    most_cut = min(1 / 3, 3 / largest)
    return Scheme(
        name=f"mlx:{bits}bit",
        summary=f"{bits}-bit integers with a scale and a bias for each group, for MLX",
        scope=Scope.LINEAR_WEIGHTS,
        dtype="U32",
        tolerance=Rounding(
            relative=0.0, smallest=0.501, largest=largest, most_clamped=1 / (1 - 2 * most_cut)
        ),
        needs_scales=True,
        block=32,
        group_sizes=(64, 32, 128),
        uses_importance=True,
        has_optional_search=True,
    )


# By the number of bits in a code.
MLX_SCHEMES = {bits: _mlx(bits) for bits in (2, 3, 4, 5, 6, 8)}


def _float(name: str, summary: str, dtype: str, torch_name: str, tolerance: Rounding) -> Scheme:
    return Scheme(
        name=name,
        summary=summary,
        scope=Scope.ALL_FLOATS,
        dtype=dtype,
        torch_name=torch_name,
        tolerance=tolerance,
        quantizes=False,
    )


BF16 = _float(
    "bf16", "16-bit brain float", "BF16", "bfloat16", Rounding(relative=2.0**-8, smallest=2.0**-134)
)
FP16 = _float(
    "fp16",
    "16-bit float; fails if a value would overflow",
    "F16",
    "float16",
    Rounding(relative=2.0**-11, smallest=2.0**-25),
)
FP32 = _float("fp32", "32-bit float", "F32", "float32", Rounding(relative=2.0**-24, smallest=0.0))


def _gguf(
    dtype: str,
    block: int,
    bounds: BlockBounds | GridBounds,
    *,
    fallback: Scheme,
    is_fitted: bool = True,
    needs_importance: bool = False,
) -> Scheme:
    return Scheme(
        name=dtype.lower(),
        scope=Scope.GGUF_MATRICES,
        dtype=dtype,
        tolerance=bounds,
        block=block,
        fallback=fallback,
        uses_importance=is_fitted,
        needs_importance=needs_importance,
    )


# The layouts are those of ggml/src/ggml-common.h, and the fallbacks those of src/llama-quant.cpp, in
# llama.cpp b9222.
Q8_0 = _gguf(
    "Q8_0", 32, BlockBounds(8, range(2, 34), 0.005, ends=(0x80, 0x7F)), fallback=FP16, is_fitted=False
)
Q5_1 = _gguf("Q5_1", 32, BlockBounds(5, range(4, 24), 0.035), fallback=FP16)
Q5_0 = _gguf("Q5_0", 32, BlockBounds(5, range(2, 22), 0.065), fallback=FP16)
Q4_1 = _gguf("Q4_1", 32, BlockBounds(4, range(4, 20), 0.07), fallback=FP16)
Q4_0 = _gguf("Q4_0", 32, BlockBounds(4, range(2, 18), 0.13), fallback=FP16)
Q6_K = _gguf("Q6_K", 256, BlockBounds(6, range(192), 0.06), fallback=Q8_0)
Q5_K = _gguf("Q5_K", 256, BlockBounds(5, range(16, 176), 0.1), fallback=Q5_1)
Q4_K = _gguf("Q4_K", 256, BlockBounds(4, range(16, 144), 0.18), fallback=Q5_0)
Q3_K = _gguf("Q3_K", 256, BlockBounds(3, range(96), 0.45), fallback=Q4_0)
Q2_K = _gguf("Q2_K", 256, BlockBounds(2, range(16, 80), 0.7), fallback=Q4_0)
MXFP4 = _gguf("MXFP4", 32, LevelBounds(4, range(1, 17), 0.251), fallback=FP16)
IQ4_NL = _gguf("IQ4_NL", 32, LevelBounds(4, range(2, 18), 0.25), fallback=FP16)
IQ4_XS = _gguf("IQ4_XS", 256, LevelBounds(4, range(8, 136), 0.25), fallback=IQ4_NL)
IQ3_S = _gguf("IQ3_S", 256, GridBounds(0.6), fallback=IQ4_NL)
IQ3_XXS = _gguf("IQ3_XXS", 256, GridBounds(0.7, wrong_signs=1), fallback=IQ4_NL, needs_importance=True)
IQ2_S = _gguf("IQ2_S", 256, GridBounds(0.85), fallback=IQ4_NL, needs_importance=True)
IQ2_XS = _gguf("IQ2_XS", 256, GridBounds(0.85, wrong_signs=1), fallback=IQ4_NL, needs_importance=True)
IQ2_XXS = _gguf("IQ2_XXS", 256, GridBounds(1.15, wrong_signs=1), fallback=IQ4_NL, needs_importance=True)
# diffusers 0.43 refuses these. ComfyUI-GGUF (795e451) unpacks them with NumPy on the CPU, at every step.
ONLY_FOR_LLAMA_CPP = frozenset((IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, MXFP4))

SCHEMES = {
    scheme.name: scheme
    for scheme in (
        *(FP8, FP8_BLOCK, FP8_E5M2, FP8_PLAIN, INT8, INT8_CONVROT, W8A8, W4A16, NVFP4, MXFP8, W4A8),
        *MLX_SCHEMES.values(),
        *(BF16, FP16, FP32),
        *(Q8_0, Q6_K, Q5_K, Q5_1, Q5_0, Q4_K, Q4_1, Q4_0, Q3_K, Q2_K),
        *(IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, MXFP4),
    )
}
# What a GGUF's tensor can be stored as, by its type's name.
GGUF_SCHEMES = {
    scheme.dtype: scheme
    for scheme in SCHEMES.values()
    if scheme.scope in (Scope.ALL_FLOATS, Scope.GGUF_MATRICES)
}
