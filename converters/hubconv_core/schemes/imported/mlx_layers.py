"""MLX's quantized layers: `L.weight` in 32-bit words, `L.scales`, and in the affine mode `L.biases`.

The layouts are those of mx.quantize in MLX 0.32, and the settings those of utils.py in mlx-lm 0.32.2.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hubconv_core.dtypes import FULL_PRECISION, Floats, to_float32
from hubconv_core.errors import HubconvError
from hubconv_core.schemes.imported.decoded import Decoded, found_among
from hubconv_core.schemes.in_groups import WORD_BITS, InGroups, bit_stream
from hubconv_core.schemes.nvfp4 import LEVELS
from hubconv_core.schemes.scaled import Codes, Packing, Scales, nibbles
from hubconv_core.tables.schemes import MLX_SCHEMES, MXFP8, NVFP4
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Tensor
from hubconv_core.tensor_views import edited

AFFINE = "affine"
_FOUR_BIT_FLOATS = Packing("eight E2M1 to a word", 8, lambda raw: LEVELS.take(nibbles(raw)))
_EIGHT_BIT_FLOATS = Packing("four E4M3 to a word", 4, lambda raw: to_float32(raw, MXFP8.dtype))
# A `global_scale` is an expert's peak, which NVFP4's largest code under its largest scale stands for.
_NVFP4_RANGE = 6 * 448


@dataclass(frozen=True)
class Form:
    """How one layer is quantized, under the keys that config.json uses."""

    bits: int
    group_size: int
    mode: str = AFFINE


_NVFP4 = Form(4, 16, "nvfp4")
_FLOAT_FORMS = {form.mode: form for form in (_NVFP4, Form(4, 32, "mxfp4"), Form(8, 32, "mxfp8"))}
_USUAL_FORMS = {AFFINE: Form(4, 64), **_FLOAT_FORMS}


@dataclass(frozen=True)
class Layer:
    """The tensors that MLX stored for a module."""

    path: str
    weight: Tensor
    scales: Tensor
    biases: Tensor | None = None
    global_scale: Tensor | None = None

    def stated_form(self, settings: Mapping[str, Any]) -> Form | None:
        """Reads its own entry in the config, or else the entries that all layers share."""
        own = settings.get(self.path, True)
        stated = settings if own is True else own
        if not stated or not isinstance(stated, Mapping):
            return None
        usual = _USUAL_FORMS.get(str(stated.get("mode") or AFFINE))
        if usual is None:
            return None
        bits = stated.get("bits") or usual.bits
        group_size = stated.get("group_size") or usual.group_size
        return Form(bits, group_size, usual.mode) if type(bits) is type(group_size) is int else None

    def evident_form(self, columns: int | None) -> Form | None:
        """Works the form out from the shapes. The affine mode needs the width of the decoded weight."""
        candidates = list(_FLOAT_FORMS.values())
        if columns and self._has_matching_rows:
            bits = self.weight.shape[-1] * WORD_BITS // columns
            candidates.append(Form(bits, columns // self.scales.shape[-1]))
        return next(filter(self.fits, candidates), None)

    def fits(self, form: Form) -> bool:
        if not self._has_matching_rows or not 1 <= form.bits <= 8:
            return False
        columns = self.scales.shape[-1] * form.group_size
        if (
            columns * form.bits != self.weight.shape[-1] * WORD_BITS
            or columns % 8
            or columns > MAX_ROW_ELEMENTS
        ):
            return False
        if self.global_scale and not (
            form == _NVFP4 and _is_floats(self.global_scale, self.weight.shape[:-2])
        ):
            return False
        if form.mode == AFFINE:
            return self.scales.dtype in FULL_PRECISION and _is_floats(self.biases, self.scales.shape)
        return form == _FLOAT_FORMS[form.mode] and self.scales.dtype == "U8" and not self.biases

    @property
    def _has_matching_rows(self) -> bool:
        is_matrix = len(self.weight.shape) >= 2 and self.scales.count > 0
        return is_matrix and self.weight.shape[:-1] == self.scales.shape[:-1]


def stored_layers(tensors: Mapping[str, Tensor]) -> Iterator[Layer]:
    for name, weight in tensors.items():
        path, _, kind = name.rpartition(".")
        if weight.dtype == "U32" and kind == "weight" and f"{path}.scales" in tensors:
            yield Layer(
                path, weight, **found_among(tensors, f"{path}.", ("scales", "biases", "global_scale"))
            )


def layers_in(tensors: Mapping[str, Tensor], settings: Mapping[str, Any], dtype: str) -> Iterator[Decoded]:
    """Decodes each layer as the config states. Four bits in groups of 64 have the shapes of eight in 32."""
    for layer in stored_layers(tensors):
        form = layer.stated_form(settings)
        if form is None or not layer.fits(form):
            raise _misfit(layer, form)
        stored = (layer.weight, layer.scales, layer.biases, layer.global_scale)
        yield Decoded(_weight_of(layer, form, dtype), list(filter(None, stored)))


def _is_floats(tensor: Tensor | None, shape: tuple[int, ...]) -> bool:
    return tensor is not None and tensor.dtype in FULL_PRECISION and tensor.shape == shape


def _weight_of(layer: Layer, form: Form, dtype: str) -> Tensor:
    grid = layer.scales
    if form.mode == AFFINE:
        dtype = grid.dtype
        # Only `verify` asks for the scheme, and only about the widths that hubconv writes.
        codes = Codes(layer.weight, MLX_SCHEMES.get(form.bits, MLX_SCHEMES[8]), bit_stream(form.bits))
    elif form.bits == 8:
        codes = Codes(layer.weight, MXFP8, _EIGHT_BIT_FLOATS)
    else:
        codes = Codes(layer.weight, NVFP4, _FOUR_BIT_FLOATS)
    if form == _NVFP4:
        grid = replace(grid, dtype="F8_E4M3")
    computed = InGroups(codes, Scales(grid, (1, form.group_size)), biases=layer.biases)
    weight = Tensor(layer.weight.name, dtype, codes.shape, layer.weight.extent, computed)
    return _with_global_scale(weight, layer.global_scale) if layer.global_scale else weight


def _with_global_scale(weight: Tensor, global_scale: Tensor) -> Tensor:
    height, columns = weight.shape[-2:]

    def scaled(values: Floats, rows: slice, peaks: Floats) -> Floats:
        experts = np.arange(rows.start, rows.stop) // height
        return np.asarray(values * (peaks.ravel()[experts, None] / np.float32(_NVFP4_RANGE)))

    return edited(weight, "MLX's global scale", [global_scale], scaled, columns=columns)


def _misfit(layer: Layer, form: Form | None) -> HubconvError:
    stored = filter(None, (layer.weight, layer.scales, layer.biases, layer.global_scale))
    shapes = ", ".join(f"{each.name.rpartition('.')[2]} {each.dtype} {list(each.shape)}" for each in stored)
    if form:
        stated = f"{form.mode}, {form.bits} bits, groups of {form.group_size}"
        fault = f"does not fit what config.json states ({stated})"
    else:
        fault = "has no known mode, bits and group size in config.json"
    return HubconvError(
        f"Layer {layer.path} is quantized for MLX ({shapes}), and {fault}.",
        "Restore the config.json that belongs to these weights, or convert the full-precision original.",
    )
