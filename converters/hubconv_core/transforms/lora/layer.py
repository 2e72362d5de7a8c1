"""One layer of an adapter together with the weight that it changes, as methods.py works on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hubconv_core.dtypes import Floats
from hubconv_core.errors import HubconvError
from hubconv_core.models.blueprint import Role
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import edited
from hubconv_core.transforms.lora.adapter import Adapter, Change
from hubconv_core.transforms.lora.settings import MERGE_IT_YOURSELF
from hubconv_core.transforms.lora.slots import Slot, gathered


@dataclass(frozen=True)
class Layer:
    adapter: Adapter
    change: Change
    slots: Sequence[Slot]

    @cached_property
    def weight(self) -> Tensor:
        """Gives the weight as the trainer saw it, although the model may hold it fused or in pieces."""
        return gathered(self.slots)

    @cached_property
    def is_transposed(self) -> bool:
        """Tells whether the weight is stored as [in, out], as an embedding is and GPT-2's matrices are."""
        slot = self.slots[0]
        if "embedding_up" in self.change.tensors or slot.is_transposed:
            return True
        if role := slot.part.role_of(slot.weight):
            return role is Role.CONV1D
        is_stated = bool(self.adapter.settings.values.get("fan_in_fan_out"))
        return is_stated or slot.part.family.has_transposed_weights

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

    def scaled(self, matrix: Tensor, rank: int) -> tuple[Tensor, float]:
        """Gives the matrix and a factor that together hold alpha over the rank.

        An alpha tensor is not read while planning, so it goes into the matrix.
        """
        alpha = self.change.tensors.get("alpha")
        if not alpha:
            return matrix, self.adapter.settings.scaling(self.change.module, rank)
        return edited(matrix, "by alpha", [alpha], lambda values, _, by: values * by.ravel()), 1 / rank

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
        weight = self.slots[0].weight
        return HubconvError(
            f"{self.change.module} in {self.adapter.name} does not fit {weight.name} "
            f"{list(weight.shape)} in a way that hubconv can bake.",
            "Check that it is for this model and size.",
            MERGE_IT_YOURSELF,
        )
