"""What hubconv must know about a kind of language model to write it for llama.cpp."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from gguf import MODEL_ARCH, MODEL_ARCH_NAMES

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats.gguf import Value
from hubconv_core.loaders.llama_cpp.companion import Companion
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.loaders.llama_cpp.tokenizer.vocabulary import TokenizerRules
from hubconv_core.source.model import Part
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Tensor

# Under the templates of `gguf.Keys`, in which `{arch}` stands for the architecture's name.
ModelKeys = dict[str, Value]
# Multimodal models and trainers wrap a language model in these.
_WRAPPERS = "model|language_model|text_model"
_NOT_THE_DECODER = re.compile(r"(mtp|vis(ion|ual)\w*)\.")


class Architecture(ABC):
    """A kind of language model, of which this class assumes only an embedding, numbered blocks and a head.

    `LlamaLike` adds what most models share.
    """

    kind: ClassVar[MODEL_ARCH]
    # Where transformers keeps the decoder, and the decoder its embedding and blocks.
    body: ClassVar[str]
    embedding: ClassVar[str]
    blocks: ClassVar[str]
    head: ClassVar[str]
    # transformers leaves a nested config's defaults out of config.json.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # The values that llama.cpp's graph assumes.
    assumes: ClassVar[Mapping[str, object]] = {}
    # For a block's tensors that gguf's name map lacks, or maps without a suffix.
    renames: ClassVar[Mapping[str, str]] = {}
    tokenizer_rules: ClassVar[TokenizerRules] = TokenizerRules()
    companions: ClassVar[tuple[Companion, ...]] = ()

    def __init__(self, settings: ModelConfig) -> None:
        self.settings = settings.over(self.defaults)
        self.notes: list[str] = []
        self.left_out: list[str] = []
        for key, value in {"is_causal": True, **self.assumes}.items():
            self.settings.require(key, value)

    @classmethod
    def from_config(cls, config: ModelConfig) -> Self:
        """Reads the whole config.json, in which a multimodal model has a section for its language model."""
        return cls(text_config_of(config))

    @property
    def name(self) -> str:
        return MODEL_ARCH_NAMES[self.kind]

    @property
    @abstractmethod
    def layers(self) -> int: ...

    @abstractmethod
    def keys(self) -> ModelKeys: ...

    @abstractmethod
    def block_tensors(self) -> Iterable[str]:
        """Names the tensors that every block must have, such as `attn_norm.weight`."""

    def check_shapes(self, tensors: Mapping[str, Tensor]) -> None:  # noqa: B027
        """Refuses tensors that the config contradicts. They have their GGUF names."""

    def split(self, name: str, tensor: Tensor) -> Iterable[tuple[str, Tensor]]:
        """Cuts a fused tensor into those that llama.cpp wants, still under names in transformers' style."""
        return [(name, tensor)]

    def adapt(self, tensor: Tensor) -> Tensor:
        """Gives the values and shape that llama.cpp expects of a tensor that has its GGUF name."""
        return tensor

    def extra_tensors(self) -> Iterator[Tensor]:
        """Yields the tensors that come from the config, and not from the source's weights."""
        yield from ()

    def own_tensors(self, part: Part, *, needs_head: bool = True) -> dict[str, Tensor]:
        """Gives the language model's tensors, named as if it had been saved alone."""
        config = ModelConfig(part.config)
        inside, others = self._sorted_out(part.checkpoint.tensors)
        unexplained = [name for name in others if not name.startswith("mtp.")]
        if unexplained and "text_config" not in config.values:
            raise HubconvError(
                f"{part.weights.label} holds {some_of(unexplained)}, which a language model in llama.cpp "
                "has no place for.",
                "Choose a target other than GGUF.",
            )
        is_tied = any(each.values.get("tie_word_embeddings") for each in (config, self.settings))
        if needs_head and f"{self.head}.weight" not in inside and not is_tied:
            raise HubconvError(
                f"{part.weights.label} has no {self.head}, and its embeddings are not tied, so it cannot "
                "predict tokens.",
                "Convert the model that was saved for text generation.",
            )
        self.left_out = others
        return inside

    def _sorted_out(self, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
        """Gives the language model's tensors, and the names of the rest."""
        wrappers = rf"(?:(?:{_WRAPPERS}|{self.body})\.)*"
        embedding = re.compile(rf"({wrappers}){self.embedding}\.weight")
        head = re.compile(rf"{wrappers}({self.head}\.\w+)")
        prefix = next((found[1] for name in tensors if (found := embedding.fullmatch(name))), f"{self.body}.")
        inside = {}
        others = []
        for name, tensor in tensors.items():
            if found := head.fullmatch(name):
                inside[found[1]] = tensor
            elif name.startswith(prefix) and not _NOT_THE_DECODER.match(name.removeprefix(prefix)):
                inside[f"{self.body}.{name.removeprefix(prefix)}"] = tensor
            else:
                others.append(name)
        return inside, others


def text_config_of(config: ModelConfig) -> ModelConfig:
    return config.section("text_config") if "text_config" in config.values else config


def role_of(tensor: Tensor) -> str:
    """Gives `attn_q` for `blk.0.attn_q.weight`, and `output_norm` for `output_norm.weight`."""
    words = tensor.name.split(".")
    return words[2] if words[0] == "blk" else words[0]


def check_length(tensor: Tensor, axis: int, expected: int) -> None:
    has_that_length = bool(tensor.shape) and tensor.shape[axis] == expected
    if not has_that_length or not tensor.count or max(tensor.shape[1:], default=0) > MAX_ROW_ELEMENTS:
        raise HubconvError(
            f"{tensor.name} has the shape {list(tensor.shape)}, where config.json implies a side of "
            f"{expected}.",
            "Check that the config belongs to these weights.",
        )
