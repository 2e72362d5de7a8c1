"""A language model and its companions as GGUF files."""

from dataclasses import replace

from hubconv_core.errors import HubconvError, UsageError
from hubconv_core.hints import Hints
from hubconv_core.loaders.llama_cpp.architectures import architecture_for
from hubconv_core.loaders.llama_cpp.companion import Companion
from hubconv_core.loaders.llama_cpp.conversion import BACKBONE
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Part
from hubconv_core.writers.gguf import GgufWriter
from hubconv_core.writers.gguf_language_model import LanguageModelRules, UniformRules
from hubconv_core.writers.gguf_types import LayerRules
from hubconv_core.writers.order import Order


class LlamaCppWriter(GgufWriter):
    max_name_bytes = 63
    reads_shards = True
    describes_model = True

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        if order.recipe.arch:
            raise UsageError(
                Phrase("--arch labels a denoiser, and a model for llama.cpp names its own."), "Leave it out."
            )
        self._companions: dict[Part, Companion] = {}
        for name, part in order.model.companions.items():
            declared = architecture_for(ModelConfig(part.config)).companions
            self._companions[part] = next(each for each in declared if each.name == name)

    @property
    def parts(self) -> list[Part]:
        return [*self.order.model.parts, *self._companions]

    def rules_for(self, part: Part) -> LayerRules:
        companion = self._companions.get(part)
        if companion and not companion.is_language_model:
            return UniformRules(part, self.mix, quantizes_every_matrix=companion.quantizes_every_matrix)
        return LanguageModelRules(part, self.mix, has_importance=self.imatrix_for(part) is not None)

    def architecture_label(self, part: Part) -> str:
        raise HubconvError(
            f"{part.weights.label} names no architecture, so llama.cpp cannot load it.", "Download it again."
        )

    def shard_limit(self, part: Part) -> int | None:
        # A companion with a loader of its own is read from one file.
        if part in self._companions and not self._companions[part].is_language_model:
            return None
        return super().shard_limit(part)

    def label_of(self, part: Part) -> str:
        component = self._component(part)
        return f"{part.weights.label} ({component})" if component else part.weights.label

    def name_words(self, part: Part) -> list[str]:
        model = self.order.model
        if not self._component(part):
            return super().name_words(part)
        first = self._companions[part].name if part in self._companions else ""
        return [first, model.short_name, model.suffix.removeprefix("-")]

    def notes_for(self, part: Part) -> list[str]:
        notes = super().notes_for(part)
        return [f"{self._component(part)}: {note}" for note in notes] if len(self.parts) > 1 else notes

    def hints(self) -> Hints:
        return replace(super().hints(), components=tuple(filter(None, map(self._component, self.parts))))

    def _component(self, part: Part) -> str | None:
        """Gives what `--component` calls the part's file, in a model that becomes several."""
        if part in self._companions:
            return self._companions[part].name
        return BACKBONE if part.family.gguf_components else None
