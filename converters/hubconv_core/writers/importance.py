"""Finds each weight's entry in an importance matrix, whose names are llama.cpp's."""

import re

from hubconv_core.formats.imatrix import Importance, read_imatrix
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.writers.order import Order

_IN_BLOCK = re.compile(r"model\.layers\.(\d+)\.\w+\.(\w+)_proj\.weight")
_ROLES = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output"}


class Importances:
    def __init__(self, order: Order, part: Part) -> None:
        self._matrix = read_imatrix(order.recipe.imatrix) if order.recipe.imatrix else None

    def of(self, weight: Tensor) -> Importance | None:
        if self._matrix is None:
            return None
        name = "output.weight" if weight.name.endswith(("lm_head.weight", "embed_tokens.weight")) else ""
        if found := _IN_BLOCK.fullmatch(weight.name):
            name = f"blk.{found[1]}.{_ROLES.get(found[2], 'ffn_' + found[2])}.weight"
        sums = self._matrix.entries.get(name)
        return Importance(sums) if sums else None

    def notes(self) -> list[str]:
        return []
