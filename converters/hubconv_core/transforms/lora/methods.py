"""PEFT's methods other than a plain LoRA, as peft 0.22 computes them at inference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hubconv_core.dtypes import FULL_PRECISION, Floats
from hubconv_core.errors import HubconvError
from hubconv_core.models.blueprint import Role
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import edited
from hubconv_core.transforms.lora.adapter import Adapter, Change
from hubconv_core.transforms.lora.addresses import Slot
from hubconv_core.transforms.lora.settings import MERGE_IT_YOURSELF
from hubconv_core.transforms.lora.statistics import leading_part, norms

_PLAIN_ROLES = {"up", "down", "up_bias", "alpha", "diff", "diff_b", "embedding_up", "embedding_down"}
# These move a part of each weight into the LoRA as training starts, and peft does so again on loading.
_DECOMPOSING_STARTS = ("pissa", "olora")


def is_plain(adapter: Adapter, change: Change) -> bool:
    """Tells whether the change only adds a product, or a whole difference, to the module's tensors."""
    return change.tensors.keys() <= _PLAIN_ROLES and not _decomposition(adapter, change)


def is_transposed(adapter: Adapter, change: Change, slot: Slot) -> bool:
    """Tells whether the weight is stored as [in, out], as an embedding is and GPT-2's matrices are."""
    if "embedding_up" in change.tensors:
        return True
    if role := slot.part.role_of(slot.weight):
        return role is Role.CONV1D
    return bool(adapter.settings.values.get("fan_in_fan_out")) or slot.part.family.has_transposed_weights


def changed_by_method(adapter: Adapter, change: Change, slots: Sequence[Slot]) -> Iterator[Tensor]:
    layer = _Layer(adapter, change, slots[0])
    is_whole_matrix = len(slots) == 1 and len(slots[0].weight_rows) == layer.weight.shape[0]
    if not is_whole_matrix or layer.weight.dtype not in FULL_PRECISION or not layer.weight.count:
        raise layer.misfit()
    if "multipliers" in change.tensors:
        yield from _ia3(layer)
    elif "hada_w1_a" in change.tensors:
        yield _loha(layer)
    elif any(role.startswith("lokr") for role in change.tensors):
        yield _lokr(layer)
    elif "up" in change.tensors and "up_bias" not in change.tensors:
        yield _low_rank(layer)
    else:
        raise layer.misfit()


def _decomposition(adapter: Adapter, change: Change) -> str | None:
    start = str(adapter.settings.values.get("init_lora_weights")).lower()
    return start if start in _DECOMPOSING_STARTS and "embedding_up" not in change.tensors else None


@dataclass(frozen=True)
class _Layer:
    adapter: Adapter
    change: Change
    slot: Slot

    @property
    def weight(self) -> Tensor:
        return self.slot.weight

    @property
    def is_transposed(self) -> bool:
        return is_transposed(self.adapter, self.change, self.slot)

    @property
    def sides(self) -> tuple[int, int]:
        """Gives the numbers of outputs and of inputs."""
        rows = self.weight.shape[0]
        columns = self.weight.count // rows
        return (columns, rows) if self.is_transposed else (rows, columns)

    def matrices(self, *roles: str) -> list[Tensor]:
        found = [self.change.tensors.get(role) for role in roles]
        if not all(each and len(each.shape) > 1 and each.count for each in found):
            raise self.misfit()
        return [each for each in found if each]

    def check_product(self, left: Tensor, right: Tensor) -> None:
        is_a_product = left.count == left.shape[0] * right.shape[0]
        if not is_a_product or (left.shape[0], right.count // right.shape[0]) != self.sides:
            raise self.misfit()

    def product(self, left: Floats, right: Floats, rows: slice) -> Floats:
        """Gives those rows of the stored weight's change."""
        left = left.reshape(len(left), -1)
        right = right.reshape(len(right), -1)
        return right.T[rows] @ left.T if self.is_transposed else left[rows] @ right

    def along_outputs(self, vector: Floats, rows: slice) -> Floats:
        return vector.reshape(1, -1) if self.is_transposed else vector.reshape(-1, 1)[rows]

    def edited(
        self, tensor: Tensor, label: object, wholes: Sequence[Tensor], edit: Callable[..., Floats]
    ) -> Tensor:
        """Makes the edit, and goes as far towards its result as the adapter's strength says."""
        strength = np.float32(self.adapter.strength)

        def weighted(values: Floats, rows: slice, *arrays: Floats) -> Floats:
            result = edit(values, rows, *arrays)
            if not np.isfinite(result).all():
                raise HubconvError(
                    f"{self.change.module} in {self.adapter.name} gives NaN or infinity.",
                    "That adapter is damaged.",
                )
            return result if strength == 1 else values + strength * (result - values)

        return edited(tensor, (label, self.adapter.strength, self.is_transposed), wholes, weighted)

    def misfit(self) -> HubconvError:
        return HubconvError(
            f"{self.change.module} in {self.adapter.name} does not fit {self.weight.name} "
            f"{list(self.weight.shape)} in a way that hubconv can bake.",
            "Check that it is for this model and size.",
            MERGE_IT_YOURSELF,
        )


def _low_rank(layer: _Layer) -> Tensor:
    """Bakes DoRA, AdaLoRA, or a LoRA that took a part of the weight as its start."""
    given = layer.change.tensors
    settings = layer.adapter.settings
    up, down = layer.matrices("up", "down")
    layer.check_product(up, down)
    rank = layer.change.rank
    if "weights_of_ranks" in given:
        if given["weights_of_ranks"].count != rank:
            raise layer.misfit()
        down = edited(
            down, "by rank", [given["weights_of_ranks"]], lambda v, rows, by: v * by.reshape(-1, 1)[rows]
        )
        rank = settings.stated_rank(layer.change.module)
    factor = settings.scaling(layer.change.module, rank)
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

    label = ("low rank", factor, start)
    if "magnitude" not in given:
        return layer.edited(layer.weight, label, wholes, added)
    if given["magnitude"].count != layer.sides[0]:
        raise layer.misfit()
    lengths = norms(
        edited(layer.weight, (label, layer.is_transposed), wholes, added), of_columns=layer.is_transposed
    )

    def rescaled(values: Floats, rows: slice, wanted: Floats, found: Floats, *arrays: Floats) -> Floats:
        return added(values, rows, *arrays) * layer.along_outputs(wanted.ravel() / found, rows)

    return layer.edited(layer.weight, ("dora", label), [given["magnitude"], lengths, *wholes], rescaled)


def _ia3(layer: _Layer) -> Iterator[Tensor]:
    """Multiplies a layer's outputs, or a feed-forward layer's inputs."""
    (vector,) = layer.matrices("multipliers")
    outputs, inputs = layer.sides
    if len(layer.weight.shape) != 2 or vector.shape not in ((outputs, 1), (1, inputs)):
        raise layer.misfit()
    scales_outputs = vector.shape == (outputs, 1)
    scales_rows = scales_outputs != layer.is_transposed

    def of_rows(values: Floats, rows: slice, by: Floats) -> Floats:
        return values * by.reshape(-1, 1)[rows]

    def of_columns(values: Floats, rows: slice, by: Floats) -> Floats:
        return values * by.reshape(1, -1)

    yield layer.edited(layer.weight, ("ia3", scales_rows), [vector], of_rows if scales_rows else of_columns)
    bias = layer.slot.part.checkpoint.tensors.get(layer.weight.name.removesuffix("weight") + "bias")
    if bias and scales_outputs and bias.shape == (outputs,):
        yield layer.edited(bias, "ia3", [vector], of_rows)


def _loha(layer: _Layer) -> Tensor:
    """Adds two low-rank products, multiplied element by element."""
    wholes = layer.matrices("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")
    layer.check_product(*wholes[:2])
    layer.check_product(*wholes[2:])
    factor = layer.adapter.settings.scaling(layer.change.module, wholes[1].shape[0])

    def added(values: Floats, rows: slice, *arrays: Floats) -> Floats:
        first = layer.product(arrays[0], arrays[1], rows)
        return values + factor * first * layer.product(arrays[2], arrays[3], rows)

    return layer.edited(layer.weight, ("loha", factor), wholes, added)


def _lokr(layer: _Layer) -> Tensor:
    """Adds the Kronecker product of two matrices, each of which may itself be a low-rank product."""
    given = layer.change.tensors
    outer, inner = (
        layer.matrices(name) if name in given else layer.matrices(f"{name}_a", f"{name}_b")
        for name in ("lokr_w1", "lokr_w2")
    )
    are_products = all(len(pair) == 1 or pair[0].shape[-1] == pair[1].shape[0] for pair in (outer, inner))
    are_matrices = all(len(each.shape) == 2 for each in (*outer, *inner, layer.weight))
    sides = (outer[0].shape[0] * inner[0].shape[0], outer[-1].shape[-1] * inner[-1].shape[-1])
    if layer.is_transposed or not (are_products and are_matrices) or sides != layer.sides:
        raise layer.misfit()
    settings = layer.adapter.settings
    factor = settings.scaling(layer.change.module, settings.stated_rank(layer.change.module))

    def added(values: Floats, rows: slice, *arrays: Floats) -> Floats:
        halves = (arrays[: len(outer)], arrays[len(outer) :])
        first, second = (half[0] @ half[1] if len(half) == 2 else half[0] for half in halves)
        blocks, within = np.divmod(np.arange(rows.start, rows.stop), len(second))
        product: Floats = (first[blocks, :, None] * second[within, None, :]).reshape(values.shape)
        return values + np.float32(factor) * product

    return layer.edited(layer.weight, ("lokr", factor), [*outer, *inner], added)
