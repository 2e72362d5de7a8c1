"""The methods other than a plain LoRA: DoRA, LoHa, LoKr and PEFT's others.

What PEFT saved is computed as peft 0.22 does at inference. kohya's and LyCORIS's files are computed as in
comfy/weight_adapter/ of ComfyUI 0.29.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hubconv_core.dtypes import FULL_PRECISION, Floats
from hubconv_core.errors import HubconvError
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import RowEdit, edited, transposed
from hubconv_core.transforms.lora.adapter import Adapter, Change
from hubconv_core.transforms.lora.keys import LOKR_ROLES
from hubconv_core.transforms.lora.layer import Layer
from hubconv_core.transforms.lora.slots import is_whole_weight
from hubconv_core.transforms.lora.statistics import leading_part, norms
from hubconv_core.transforms.lora.tucker import with_core

_PLAIN_ROLES = {
    *("up", "down", "up_bias", "alpha", "embedding_up", "embedding_down"),
    *("diff", "diff_b", "reshape_weight"),
}
# These move a part of each weight into the LoRA as training starts, and peft does so again on loading.
_DECOMPOSING_STARTS = ("pissa", "olora")
_EPSILON = np.finfo(np.float32).eps


@dataclass(frozen=True)
class _Addition:
    """A method's change at full strength. `added` gives rows of the weight with it, from `wholes`."""

    label: object
    wholes: Sequence[Tensor]
    added: RowEdit


def is_plain(adapter: Adapter, change: Change) -> bool:
    """Tells whether the change only adds a product, or a whole difference, to the module's tensors."""
    return change.tensors.keys() <= _PLAIN_ROLES and not _decomposition(adapter, change)


def changed_weight(layer: Layer) -> Tensor:
    """Gives the layer's weight after a change that is not plain."""
    given = layer.change.tensors
    first = layer.slots[0].weight
    for slot in layer.slots:
        weight = slot.weight
        if weight.dtype not in FULL_PRECISION or not weight.count or weight.shape[1:] != first.shape[1:]:
            raise layer.misfit()
    if "set_weight" in given:
        return _replacement(layer)
    if "multipliers" in given:
        return _ia3(layer)
    addition = _addition(layer)
    if "magnitude" in given:
        return _with_magnitudes(layer, addition)
    if "dora_scale" in given:
        return _with_dora_scale(layer, addition)
    return layer.edited(layer.weight, addition.label, addition.wholes, addition.added)


def changed_bias(layer: Layer) -> Tensor | None:
    """Gives the layer's bias after its method, if that changes it. Only IA³ on outputs does."""
    vector = layer.change.tensors.get("multipliers")
    bias = layer.slots[0].bias
    outputs = layer.sides[0]
    if not vector or not bias or vector.shape != (outputs, 1) or bias.shape != (outputs,):
        return None
    return layer.edited(bias, "ia3", [vector], _times_rows)


def _decomposition(adapter: Adapter, change: Change) -> str | None:
    start = str(adapter.settings.values.get("init_lora_weights")).lower()
    return start if start in _DECOMPOSING_STARTS and "embedding_up" not in change.tensors else None


def _addition(layer: Layer) -> _Addition:
    given = layer.change.tensors
    if "hada_w1_a" in given:
        return _loha(layer)
    if any(role in given for role in LOKR_ROLES):
        return _lokr(layer)
    if "up" in given and "up_bias" not in given:
        return _low_rank(layer)
    raise layer.misfit()


def _replacement(layer: Layer) -> Tensor:
    """Takes the adapter's tensor in place of the weight, at any strength."""
    new = layer.change.tensors["set_weight"]
    if new.shape != layer.weight.shape or new.dtype not in FULL_PRECISION:
        raise layer.misfit()
    return new


def _low_rank(layer: Layer) -> _Addition:
    """Adds a LoRA's product, an AdaLoRA's, or that of a LoRA that took a part of the weight as its start."""
    given = layer.change.tensors
    up, down = layer.matrices("up", "down")
    layer.check_product(up, down)
    rank = layer.change.rank
    if "weights_of_ranks" in given:
        if given["weights_of_ranks"].count != rank:
            raise layer.misfit()
        down = edited(down, "by rank", [given["weights_of_ranks"]], _times_rows)
        rank = layer.adapter.settings.stated_rank(layer.change.module)
    up, factor = layer.scaled(up, rank)
    wholes = [up, down]
    start = _decomposition(layer.adapter, layer.change)
    if start and (layer.is_transposed or len(layer.weight.shape) != 2 or rank > min(layer.sides)):
        raise layer.misfit()
    if start:
        wholes.append(leading_part(layer.weight, rank, by_singular_values=start == "pissa"))
    # PiSSA divides its part by the factor, and OLoRA does not.
    moved = factor if start == "olora" else 1

    def added(values: Floats, rows: slice, left: Floats, right: Floats, *taken: Floats) -> Floats:
        for part in taken:
            outputs = layer.sides[0]
            values = values - moved * (part[:outputs][rows] @ part[outputs:].T)
        return values + factor * layer.product(left, right, rows)

    return _Addition(("low rank", factor, start), wholes, added)


def _pair(layer: Layer, name: str, core_name: str) -> list[Tensor]:
    """Gives the left and right matrices of one of LoHa's or LoKr's products, with any Tucker core undone."""
    left, right = layer.matrices(f"{name}_a", f"{name}_b")
    if core_name not in layer.change.tensors:
        return [left, right]
    joined = with_core(layer.change.tensors[core_name], right)
    if not joined or len(left.shape) != 2:
        raise layer.misfit()
    return [transposed(left), joined]


def _loha(layer: Layer) -> _Addition:
    """Adds two low-rank products, multiplied element by element."""
    first = _pair(layer, "hada_w1", "hada_t1")
    second = _pair(layer, "hada_w2", "hada_t2")
    layer.check_product(*first)
    layer.check_product(*second)
    left, factor = layer.scaled(first[0], layer.change.tensors["hada_w1_b"].shape[0])

    def added(values: Floats, rows: slice, *arrays: Floats) -> Floats:
        product = layer.product(arrays[0], arrays[1], rows)
        return values + factor * product * layer.product(arrays[2], arrays[3], rows)

    return _Addition(("loha", factor), [left, first[1], *second], added)


def _lokr(layer: Layer) -> _Addition:
    """Adds the Kronecker product of two matrices, each of which may itself be a low-rank product."""
    given = layer.change.tensors
    outer, inner = (
        layer.matrices(name) if name in given else _pair(layer, name, name.replace("_w", "_t"))
        for name in ("lokr_w1", "lokr_w2")
    )
    pairs = [half for half in (outer, inner) if len(half) == 2]
    are_products = all(left.shape[1:] == right.shape[:1] for left, right in pairs)
    # A convolution's kernel counts among the inner matrix's columns.
    columns = [half[-1].count // half[-1].shape[0] for half in (outer, inner)]
    sides = (outer[0].shape[0] * inner[0].shape[0], columns[0] * columns[1])
    if layer.is_transposed or not are_products or sides != layer.sides:
        raise layer.misfit()
    settings = layer.adapter.settings
    if settings.method == "LOKR":
        factor = settings.scaling(layer.change.module, settings.stated_rank(layer.change.module))
    elif pairs:
        outer[0], factor = layer.scaled(outer[0], pairs[-1][1].shape[0])
    else:
        # Two whole matrices have no rank, so any alpha beside them means nothing.
        factor = 1

    def added(values: Floats, rows: slice, *arrays: Floats) -> Floats:
        blocks, within = np.divmod(np.arange(rows.start, rows.stop), inner[0].shape[0])
        first = _rows_of(arrays[: len(outer)], blocks)
        second = _rows_of(arrays[len(outer) :], within)
        product: Floats = (first[:, :, None] * second[:, None, :]).reshape(values.shape)
        return values + np.float32(factor) * product

    return _Addition(("lokr", factor), [*outer, *inner], added)


def _rows_of(factors: Sequence[Floats], rows: np.ndarray) -> Floats:
    """Gives those rows of a matrix, or of the product of two."""
    left, *rest = (each.reshape(len(each), -1) for each in factors)
    chosen: Floats = left[rows]
    return chosen @ rest[0] if rest else chosen


def _with_magnitudes(layer: Layer, addition: _Addition) -> Tensor:
    """Bakes PEFT's DoRA, which gives each output's weights a trained length."""
    magnitude = layer.change.tensors["magnitude"]
    if magnitude.count != layer.sides[0]:
        raise layer.misfit()
    lengths = norms(_at_full_strength(layer, addition), of_columns=layer.is_transposed)

    def rescaled(values: Floats, rows: slice, wanted: Floats, found: Floats, *arrays: Floats) -> Floats:
        return addition.added(values, rows, *arrays) * layer.along_outputs(wanted.ravel() / found, rows)

    wholes = [magnitude, lengths, *addition.wholes]
    return layer.edited(layer.weight, ("dora", addition.label), wholes, rescaled)


def _with_dora_scale(layer: Layer, addition: _Addition) -> Tensor:
    """Bakes LyCORIS's DoRA, which has a trained length for each output or for each input channel."""
    scale = layer.change.tensors["dora_scale"]
    is_of_outputs = _scales_outputs(layer, scale)
    # For outputs ComfyUI divides by the lengths before the change, and for inputs by those after it.
    measured = layer.weight if is_of_outputs else _at_full_strength(layer, addition)
    lengths = norms(measured, of_columns=not is_of_outputs)

    def rescaled(values: Floats, rows: slice, wanted: Floats, found: Floats, *arrays: Floats) -> Floats:
        changed = addition.added(values, rows, *arrays)
        if is_of_outputs:
            return _times_rows(changed, rows, wanted.ravel() / (found + _EPSILON))
        # A convolution has a column for each place in each channel's kernel.
        by_channel = found.reshape(scale.count, -1)
        ratios = wanted.ravel() / (np.linalg.norm(by_channel, axis=1) + _EPSILON)
        return _times_columns(changed, rows, np.repeat(ratios, by_channel.shape[1]))

    wholes = [scale, lengths, *addition.wholes]
    return layer.edited(layer.weight, ("dora scale", is_of_outputs, addition.label), wholes, rescaled)


def _scales_outputs(layer: Layer, scale: Tensor) -> bool:
    if layer.is_transposed or len(layer.weight.shape) < 2:
        raise layer.misfit()
    outputs, inputs = layer.weight.shape[:2]
    fits_outputs = scale.shape[:1] == (outputs,) and scale.count == outputs
    fits_inputs = scale.count == inputs and (len(scale.shape) == 1 or scale.shape[:2] == (1, inputs))
    if fits_outputs and fits_inputs and outputs > 1:
        raise HubconvError(
            f"{layer.adapter.name} is a DoRA adapter whose {scale.name} does not show which side of a "
            "square weight it scales.",
            "Save it with the shape [outputs, 1] or [1, inputs].",
        )
    if not (fits_outputs or fits_inputs):
        raise layer.misfit()
    return fits_outputs


def _at_full_strength(layer: Layer, addition: _Addition) -> Tensor:
    return edited(layer.weight, (addition.label, layer.is_transposed), addition.wholes, addition.added)


def _ia3(layer: Layer) -> Tensor:
    """Multiplies a layer's outputs, or a feed-forward layer's inputs."""
    (vector,) = layer.matrices("multipliers")
    outputs, inputs = layer.sides
    is_a_matrix = is_whole_weight(layer.slots) and len(layer.weight.shape) == 2
    if not is_a_matrix or vector.shape not in ((outputs, 1), (1, inputs)):
        raise layer.misfit()
    scales_outputs = vector.shape == (outputs, 1)
    scales_rows = scales_outputs != layer.is_transposed
    edit = _times_rows if scales_rows else _times_columns
    return layer.edited(layer.weight, ("ia3", scales_rows), [vector], edit)


def _times_rows(values: Floats, rows: slice, by: Floats) -> Floats:
    return values * by.reshape(-1, 1)[rows]


def _times_columns(values: Floats, rows: slice, by: Floats) -> Floats:
    return values * by.reshape(1, -1)
