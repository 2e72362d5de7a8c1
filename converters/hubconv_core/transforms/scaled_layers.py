"""Works out how one layer's weight follows from its codes and scales. It never guesses a dialect."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

from hubconv_core.dtypes import FULL_PRECISION
from hubconv_core.errors import HubconvError
from hubconv_core.schemes.int8 import ROTATION_GROUP, W4A4_FORMAT
from hubconv_core.schemes.marker import Marker, UnreadableLayer
from hubconv_core.schemes.scaled import Codes, Scaled, Scales, StoredLayer
from hubconv_core.schemes.w4a8 import W6A8_FORMAT
from hubconv_core.tables.schemes import INT8, NVFP4, SCHEMES
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Tensor
from hubconv_core.transforms.markers import MARKER

# ComfyUI and compressed-tensors; ComfyUI's older form; block-wise; W4A8's for each row. All multiply.
_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv", "weight_s_channel")
_OVERALL_SCALES = ("weight_scale_2", "weight_global_scale")
_GROUP_TABLES = ("weight_s_rel", "weight_codebook")
_LOW_RANK = ("svdquant_lora_b", "svdquant_lora_a")
# They say how to run a quantized layer, and mean nothing once it is not.
_RUNTIME = (
    MARKER,
    "input_scale",
    "scale_input",
    "activation_scale",
    "output_scale",
    "input_global_scale",
    "weight_shape",
)
# With these, codes times scales are not the weights.
_NOT_UNDERSTOOD = ("weight_zero_point", "weight_zero", "weight_g_idx", "weight_offset", "weight_correction")
QUANTIZER_SUFFIXES = (
    *(*_SCALES, *_OVERALL_SCALES, *_GROUP_TABLES, *_LOW_RANK),
    *(*_RUNTIME, *_NOT_UNDERSTOOD, "pre_quant_scale"),
)
_FORMATS = {*(scheme.marker for scheme in SCHEMES.values()), W4A4_FORMAT, W6A8_FORMAT}
_ROTATION_SIZES = (4, 16, 64, 256, 1024)
# diffusers names this method for a file in ComfyUI's forms, which only markers describe.
COMFYUI_METHOD = "comfy"

# Each scheme's test of whether a layer is stored in it.
_RECOGNISERS: list[Callable[[StoredLayer], Codes | None]] = [
    import_module(f"hubconv_core.schemes.{module}").codes_of
    for module in dict.fromkeys(scheme.scaled_in for scheme in SCHEMES.values())
    if module
]


def tensors_beside(weight_name: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gives the tensors that a quantizer put beside a weight, by the last part of their names."""
    layer, dot, kind = weight_name.rpartition(".")
    if kind not in ("weight", "weight_packed"):
        return {}
    names = {suffix: layer + dot + suffix for suffix in QUANTIZER_SUFFIXES}
    return {suffix: tensors[name] for suffix, name in names.items() if name in tensors}


def scaled_weight(
    stored: Tensor, beside: Mapping[str, Tensor], marker: Marker | None, settings: Mapping[str, Any]
) -> Scaled | None:
    """Gives the layer's weight as computed from its codes and scales. `settings` are the config's.

    It gives None for a form that is not known, and raises if the layer is ambiguous or contradicts itself.
    """
    if marker and marker.format not in _FORMATS:
        raise UnreadableLayer(stored, f"is in the format {marker.format}, which hubconv cannot read")
    layer = _stored_layer(stored, beside, marker, settings)
    codes = next(filter(None, (recognise(layer) for recognise in _RECOGNISERS)), None) if layer else None
    if marker:
        _check_agrees(stored, codes, marker)
    if layer is None or codes is None:
        return None
    if not marker:
        _check_dialect_is_stated(codes, settings)
    grid = layer.scales
    smoothing = beside.get("pre_quant_scale")
    factors = tuple(beside[name] for name in _LOW_RANK if name in beside)
    rotation = _rotation(codes, marker) if marker else 0
    is_matrix = len(codes.shape) == 2 and codes.shape[1] <= MAX_ROW_ELEMENTS
    needs_rows = codes.packing or smoothing or factors or rotation or grid.dtype not in FULL_PRECISION
    if (needs_rows and not is_matrix) or not _corrections_fit(codes.shape, smoothing, factors):
        return None
    if marker and not layer.has_float_scales:
        scales = _swizzled(codes, grid)
    else:
        scales = Scales(grid, _block(codes, grid, settings))
    return Scaled(codes, replace(scales, overall=layer.overall_scale), marker, rotation, smoothing, factors)


def _stored_layer(
    stored: Tensor, beside: Mapping[str, Tensor], marker: Marker | None, settings: Mapping[str, Any]
) -> StoredLayer | None:
    grids = [beside[suffix] for suffix in _SCALES if suffix in beside]
    overall = next((beside[suffix] for suffix in _OVERALL_SCALES if suffix in beside), None)
    if not grids or not stored.shape or beside.keys() & set(_NOT_UNDERSTOOD):
        return None
    if overall and (overall.count != 1 or overall.dtype not in FULL_PRECISION):
        return None
    grid = grids[0]
    if marker and marker.format == NVFP4.marker and grid.dtype == "U8":
        # Older writers store these scales as plain bytes, and ComfyUI reads them as E4M3.
        grid = replace(grid, dtype="F8_E4M3")
    return StoredLayer(stored, grid, overall, marker, _stated_groups(settings), beside)


def _check_agrees(stored: Tensor, codes: Codes | None, marker: Marker) -> None:
    """Refuses a marker that describes other tensors than the layer has."""
    if marker.format is None:
        if codes is None or codes.scheme.needs_scales:
            raise UnreadableLayer(stored, "has a marker that names no format")
    elif codes is None or codes.format != marker.format:
        raise UnreadableLayer(
            stored, f"is marked as the format {marker.format}, which its type and scales do not fit"
        )
    if marker.settings.get("orig_shape", list(codes.shape)) != list(codes.shape):
        raise UnreadableLayer(stored, "is padded")
    has_fixed_blocks = codes.scheme.block > 1 and not codes.wholes
    if has_fixed_blocks and marker.settings.get("group_size", codes.scheme.block) != codes.scheme.block:
        raise UnreadableLayer(stored, f"has another group_size than {marker.format} has")


def _check_dialect_is_stated(codes: Codes, settings: Mapping[str, Any]) -> None:
    """Refuses codes that look the same whether or not they are rotated, swizzled or in another order."""
    has_config = bool(settings) and settings.get("quant_method") != COMFYUI_METHOD
    # Only compressed-tensors uses this name.
    has_own_name = codes.stored.name.endswith("weight_packed")
    if codes.scheme.needs_scales and not has_config and not has_own_name:
        raise UnreadableLayer(
            codes.stored,
            f"holds {codes.scheme.name} codes, which tools lay out in different ways, and neither a ComfyUI "
            "marker nor a quantization_config says which",
        )


def _rotation(codes: Codes, marker: Marker) -> int:
    if not codes.is_always_rotated and not marker.settings.get("convrot"):
        return 0
    if not codes.is_always_rotated and codes.scheme is not INT8:
        raise UnreadableLayer(codes.stored, f"is marked as rotated, which {codes.format} never is in ComfyUI")
    size = marker.settings.get("convrot_groupsize", ROTATION_GROUP)
    if size not in _ROTATION_SIZES or codes.shape[-1] % size:
        raise UnreadableLayer(codes.stored, "has an invalid convrot_groupsize")
    return int(size)


def _corrections_fit(shape: tuple[int, ...], smoothing: Tensor | None, factors: Sequence[Tensor]) -> bool:
    if smoothing and smoothing.count != shape[-1]:
        return False
    if not factors:
        return True
    rank = factors[0].shape[1:]
    return [factor.shape for factor in factors] == [(shape[0], *rank), (*rank, shape[-1])]


def _swizzled(codes: Codes, grid: Tensor) -> Scales:
    rows, columns = codes.shape
    width = codes.scheme.block
    tiles = math.ceil(rows / 128) * math.ceil(columns / width / 4)
    if columns % width or grid.count != tiles * 512:
        raise _misfit(codes, grid)
    return Scales(grid, (1, width), swizzled=True)


def _block(codes: Codes, scale: Tensor, settings: Mapping[str, Any]) -> tuple[int, int]:
    """Gives the numbers of rows and of columns that share one scale."""
    if scale.count == 1:
        return 1, 1
    if len(codes.shape) == 2 and len(scale.shape) in (1, 2) and scale.count and codes.stored.count:
        rows, columns = codes.shape
        grid = (*scale.shape, 1)[:2]
        # A stated size comes first: edge blocks are partial, so the shapes alone can fit several.
        for block in [*_stated_blocks(settings), (1, columns), (128, 128)]:
            if (math.ceil(rows / block[0]), math.ceil(columns / block[1])) == grid:
                return block
        if rows % grid[0] == columns % grid[1] == 0:
            return rows // grid[0], columns // grid[1]
    raise _misfit(codes, scale)


def _misfit(codes: Codes, scale: Tensor) -> HubconvError:
    return HubconvError(
        f"{scale.name} {list(scale.shape)} does not fit {codes.stored.name} {list(codes.shape)}.",
        "Convert the full-precision original.",
    )


def _stated_groups(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    groups = settings.get("config_groups")
    if not isinstance(groups, dict):
        return []
    found = [group.get("weights") for group in groups.values() if isinstance(group, dict)]
    return [weights for weights in found if isinstance(weights, dict)]


def _stated_blocks(settings: Mapping[str, Any]) -> Iterator[tuple[int, int]]:
    for size in [
        settings.get("weight_block_size"),
        *(weights.get("block_structure") for weights in _stated_groups(settings)),
    ]:
        if (
            isinstance(size, list)
            and len(size) == 2
            and all(type(side) is int and 0 < side <= 65536 for side in size)
        ):
            yield size[0], size[1]
