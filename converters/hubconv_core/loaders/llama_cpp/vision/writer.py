"""An mmproj as a GGUF file, with its own type and options."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gguf import Keys

from hubconv_core.blob import Blob
from hubconv_core.formats import gguf
from hubconv_core.globs import Globs
from hubconv_core.loaders.llama_cpp.vision.mmproj import MMPROJ_ARCHITECTURE
from hubconv_core.loaders.llama_cpp.vision.siglip import Gemma3
from hubconv_core.plan import Item
from hubconv_core.source.mmproj_files import MMPROJ
from hubconv_core.source.model import Part
from hubconv_core.tables.mixes import Mix
from hubconv_core.tables.options import Recipe, split_tensor_type
from hubconv_core.tables.targets import TARGETS
from hubconv_core.tensor import Tensor
from hubconv_core.writers.base import Candidate
from hubconv_core.writers.gguf import GgufWriter
from hubconv_core.writers.gguf_language_model import UniformRules
from hubconv_core.writers.gguf_types import LayerRules, Narrowest
from hubconv_core.writers.order import Order

_BESIDE_QUANTIZED_MODELS = TARGETS["gguf:f16"]
_TRANSPOSED = "llama.cpp transposes it as it runs"
_NOT_QUANTIZED = "in the mmproj, which has a type of its own"


class MmprojRules(UniformRules):
    def __init__(self, part: Part, mix: Mix) -> None:
        super().__init__(part, mix)
        projector = gguf.text_of(part.checkpoint.fields.get(Keys.Clip.PROJECTOR_TYPE, b""))
        self._transposed = "mm.input_projection.weight" if projector == Gemma3.projector else None

    def obstacle(self, matrix: Tensor) -> str | None:
        return _TRANSPOSED if matrix.name == self._transposed else super().obstacle(matrix)

    def narrowest(self, tensor: Tensor, obstacle: str) -> Narrowest:
        return Narrowest.F16 if obstacle == _TRANSPOSED else super().narrowest(tensor, obstacle)


class MmprojWriter(GgufWriter):
    """Plans the mmproj of an order, so that it is the same file beside every quantized type of the model.

    An mmproj that is written alone gets the order's own type.
    """

    max_name_bytes = 63
    reads_shards = False
    describes_model = True

    def __init__(self, order: Order) -> None:
        model = order.model
        self._is_alone = not model.parts
        keeps_type = self._is_alone or not order.target.quantizes
        own = replace(
            order,
            model=replace(model, parts=(model.companions[MMPROJ],), companions={}),
            target=order.target if keeps_type else _BESIDE_QUANTIZED_MODELS,
            recipe=_without_globs_for(model.parts, order.recipe),
        )
        super().__init__(own)

    def rules_for(self, part: Part) -> LayerRules:
        return MmprojRules(part, self.mix)

    def architecture_label(self, part: Part) -> str:
        return MMPROJ_ARCHITECTURE

    def label_of(self, part: Part) -> str:
        return f"{part.weights.label} ({MMPROJ})"

    def name_words(self, part: Part) -> list[str]:
        return [MMPROJ, *super().name_words(part)]

    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        items = super().assign(part, candidates)
        if self._is_alone:
            return items
        # The error of an output is that of its converted tensors, which should be the language model's.
        return [replace(item, kept=item.kept or _NOT_QUANTIZED) for item in items]


def _without_globs_for(language_models: Sequence[Part], recipe: Recipe[Blob]) -> Recipe[Blob]:
    """Gives a recipe with only the globs that cannot have been meant for the language model.

    `*.ffn_down` matches in both files, and `v.*.ffn_down` only in the mmproj.
    """
    names = [name for part in language_models for name in part.checkpoint.tensors]

    def is_own(glob: str) -> bool:
        return not any(map(Globs([glob]).match, names))

    return Recipe(
        keep=tuple(filter(is_own, recipe.keep)),
        exclude=tuple(filter(is_own, recipe.exclude)),
        tensor_type=tuple(entry for entry in recipe.tensor_type if is_own(split_tensor_type(entry)[0])),
    )
