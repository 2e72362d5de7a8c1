"""A denoiser as GGUF, by the rules that ComfyUI-GGUF and diffusers share.

Which tensors stay wide, and which get finer types, follows tools/convert.py of city96/ComfyUI-GGUF and its
tools/lcpp.patch for llama.cpp b3962.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from hubconv_core.errors import HubconvError
from hubconv_core.models.layer_choice import EMBEDDING, NOT_LINEAR
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item
from hubconv_core.source.model import Part
from hubconv_core.tables.mixes import Mix
from hubconv_core.tables.schemes import ONLY_FOR_LLAMA_CPP, Scheme
from hubconv_core.tensor import Tensor
from hubconv_core.writers.base import Candidate
from hubconv_core.writers.gguf import GgufWriter
from hubconv_core.writers.gguf_types import LayerRules, Narrowest
from hubconv_core.writers.linear import GUESSED_NOTE, check_coverage

_SMALL_ELEMENTS = 1024
_TABLE = re.compile(r"(emb(ed|edding|eddings)?|table|tokens)\.weight$")
_VALUE = re.compile(r"(^|\.)(to_v|v|v_proj|add_v_proj)\.weight$")
_QKV = re.compile(r"qkv(_proj)?\.weight$")
_DOWN = re.compile(r"(down_proj|\.net\.2|mlp\.2|mlp\.fc2|ffn\.2|\.w2)\.weight$")


def check_torch_unpacks(scheme: Scheme) -> None:
    """Refuses a type from `--tensor-type` for a file that ComfyUI-GGUF or diffusers is to read."""
    if scheme in ONLY_FOR_LLAMA_CPP:
        raise HubconvError(
            f"Only llama.cpp unpacks {scheme.dtype} fast enough to run it.",
            Phrase("Give --tensor-type a K type, IQ4_XS or IQ4_NL instead."),
        )


@dataclass(frozen=True)
class _DenoiserRules(LayerRules):
    part: Part
    mix: Mix

    def obstacle(self, matrix: Tensor) -> str | None:
        if matrix.count <= _SMALL_ELEMENTS:
            return "small matrix"
        return self.part.reason_to_keep_in_denoiser(matrix, "")

    def narrowest(self, tensor: Tensor, obstacle: str) -> Narrowest:
        is_large_weight = tensor.name.endswith("weight") and tensor.count > _SMALL_ELEMENTS
        if not is_large_weight or not 2 <= len(tensor.shape) <= 4:
            return Narrowest.F32
        if self.part.family.is_bare_weight(tensor.name):
            return Narrowest.F32
        is_table = obstacle in (EMBEDDING, NOT_LINEAR) or _TABLE.search(tensor.name)
        if len(tensor.shape) == 2 and not is_table:
            return Narrowest.BLOCKS
        return Narrowest.F16

    def check_scheme(self, scheme: Scheme) -> None:
        check_torch_unpacks(scheme)

    def scheme_for(self, matrix: Tensor) -> Scheme:
        lifts = self.mix.denoiser
        for lifted, pattern in ((lifts.qkv, _QKV), (lifts.value, _VALUE), (lifts.down, _DOWN)):
            if lifted and pattern.search(matrix.name):
                return lifted
        return self.mix.base


class DenoiserGgufWriter(GgufWriter):
    reads_shards = False

    def rules_for(self, part: Part) -> LayerRules:
        return _DenoiserRules(part, self.mix)

    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        items = super().assign(part, candidates)
        check_coverage(self.order, part, items)
        return items

    def notes_for(self, part: Part) -> list[str]:
        notes = super().notes_for(part)
        return [*notes, GUESSED_NOTE] if part.has_guessed_layers else notes

    def known_label(self, part: Part) -> str | None:
        """Gives the architecture that the user or the family names."""
        return self.order.recipe.arch or part.family.gguf_architecture
