"""What hubconv must know about a kind of model to write it for llama.cpp, and to read it back."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from enum import Enum, auto
from typing import Any, ClassVar, Self

from gguf import Keys

from hubconv_core.loaders.llama_cpp.changes import Change, Cut
from hubconv_core.loaders.llama_cpp.companion import Companion
from hubconv_core.loaders.llama_cpp.model_config import MAX_LAYERS, ModelConfig, invalid, unsupported
from hubconv_core.loaders.llama_cpp.name_table import Names, inside, split_name
from hubconv_core.loaders.llama_cpp.stated import ModelKeys, Setting, Settings, StoredModel
from hubconv_core.loaders.llama_cpp.tokenizer.vocabulary import TokenizerRules
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Tensor

# By role, such as `attn_q`, or for a weight alone, as in `ssm_conv1d.weight`.
Changes = dict[str, Sequence[Change]]
Assumptions = Mapping[str, object]
OwnNames = Mapping[str, Sequence[str]]
# llama.cpp approximates them all in the same way.
GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


class Head(Enum):
    """What llama.cpp predicts tokens with."""

    OWN_OR_EMBEDDING = auto()
    # A tied embedding is written twice.
    OWN = auto()
    EMBEDDING = auto()
    # An encoder predicts none.
    NONE = auto()


class Architecture(ABC):
    """A kind of model, of which this class assumes only an embedding and numbered blocks.

    Most of a subclass is data. `LlamaLike` adds what most decoders share.
    """

    # llama.cpp's name for it.
    kind: ClassVar[str]

    # The module in which transformers keeps the model below its head, and the list of blocks in that.
    body: ClassVar[str] = "model"
    blocks: ClassVar[str] = "layers"
    # The tensors in the body, in each block, and beside the body.
    outer_names: ClassVar[Names]
    block_names: ClassVar[Names]
    head_names: ClassVar[Names] = {}
    # Further names that a block's tensors are found under, which are never written.
    other_block_names: ClassVar[Names] = {}
    # A pattern for buffers and copies that nothing computes with.
    unused: ClassVar[str] = r".*rotary_emb\.inv_freq"
    head: ClassVar[Head] = Head.OWN_OR_EMBEDDING
    # The tensors that a block for multi-token prediction has beside the usual ones, if llama.cpp reads any.
    prediction_names: ClassVar[Names] = {}
    # Whether those blocks go in a file of their own, since not every llama.cpp loads a model that has them.
    predicts_in_own_file: ClassVar[bool] = False
    # Those of a model that scores a text, if llama.cpp computes its head.
    classifier_names: ClassVar[Names] = {}
    # What the names of its tensors start with, of those that transformers keeps in the body.
    head_in_body: ClassVar[tuple[str, ...]] = ()
    classifier_assumes: ClassVar[Assumptions] = {}
    # For a decoder that can rerank: the prompt that asks it whether a `{document}` answers a `{query}`.
    rerank_template: ClassVar[str] = ""
    # How many Dense layers of sentence-transformers llama.cpp can run after it, and whether with a bias.
    dense_layers: ClassVar[int] = 0
    dense_has_bias: ClassVar[bool] = False

    # The model's own names for a usual setting. With none, transformers ignores that setting for this model.
    own_setting_names: ClassVar[OwnNames] = {}
    # transformers leaves a nested config's defaults out of config.json, and older releases lack settings.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # The values that llama.cpp's graph assumes. A tuple lists several that it computes alike.
    assumes: ClassVar[Assumptions] = {}
    # The keys that state a setting, and those that are the same for every model.
    stated: ClassVar[Mapping[str, Setting]] = {}
    fixed_keys: ClassVar[ModelKeys] = {}
    # The flags that no key states, each with the tensor that is there only if the flag is on.
    implied: ClassVar[Mapping[str, str]] = {}

    # The keys that llama.cpp's converter writes for it, and llama.cpp does not read.
    ignored_keys: ClassVar[tuple[str, ...]] = ()

    tokenizer_rules: ClassVar[TokenizerRules] = TokenizerRules()
    companions: ClassVar[tuple[Companion, ...]] = ()

    def __init__(self, settings: ModelConfig) -> None:
        self.settings = settings.under_usual_names(self.own_setting_names).over(self.defaults)
        self.notes: list[str] = []
        causal = {} if self.head is Head.NONE else {"is_causal": True}
        for key, value in {**causal, **self.assumes}.items():
            self.settings.require(key, *(value if isinstance(value, tuple) else [value]))
        self.layers = self.count_layers()
        # Configs state layers for multi-token prediction that their weights lack, so the tensors decide.
        self.prediction_layers = 0
        self.width = self.settings.count("hidden_size", most=MAX_ROW_ELEMENTS)
        self.heads = self.settings.count("num_attention_heads", most=4096)

    @classmethod
    def from_config(cls, config: ModelConfig) -> Self:
        """Reads the whole config.json, in which a multimodal model has a section for its language model."""
        return cls(text_config_of(config))

    def with_prediction_layers(self, count: int) -> Self:
        other = copy(self)
        other.prediction_layers = count
        return other

    def count_layers(self) -> int:
        return self.settings.count("num_hidden_layers", most=MAX_LAYERS)

    def keys(self) -> ModelKeys:
        keys: ModelKeys = {
            Keys.LLM.BLOCK_COUNT: self.layers + self.prediction_layers,
            Keys.LLM.CONTEXT_LENGTH: self.context_length(),
            Keys.LLM.EMBEDDING_LENGTH: self.width,
            Keys.LLM.FEED_FORWARD_LENGTH: self.feed_forward_length(),
            Keys.Attention.HEAD_COUNT: self.heads,
            **self.attention_keys(),
        }
        for key, setting in self.stated.items():
            if setting.name in self.settings.values or not setting.is_optional:
                keys[key] = setting.read(self.settings)
        if self.prediction_layers:
            keys[Keys.LLM.NEXTN_PREDICT_LAYERS] = self.prediction_layers
        return keys | self.fixed_keys

    def context_length(self) -> int:
        return self.settings.count("max_position_embeddings")

    def feed_forward_length(self) -> int | list[int]:
        return self.settings.count("intermediate_size")

    def attention_keys(self) -> ModelKeys:
        return {}

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        """Gives the settings, under their usual names, for which `keys` would give a GGUF's keys."""
        assumed = {key: value[0] if isinstance(value, tuple) else value for key, value in cls.assumes.items()}
        return {
            **assumed,
            "num_hidden_layers": layers_of(stored),
            "max_position_embeddings": stored.get(Keys.LLM.CONTEXT_LENGTH),
            "hidden_size": stored.get(Keys.LLM.EMBEDDING_LENGTH),
            "intermediate_size": stored.largest(Keys.LLM.FEED_FORWARD_LENGTH, 0) or None,
            "num_attention_heads": stored.largest(Keys.Attention.HEAD_COUNT),
            **stored.settings(cls.stated),
            **{flag: stored.has(name) for flag, name in cls.implied.items()},
        }

    def body_names(self) -> Names:
        """Gives the table of all tensors in the body, under the names that transformers saves."""
        return {**self.outer_names, **inside(f"{self.blocks}.*", self.block_names, "blk.*")}

    def known_names(self) -> Names:
        """Adds the names that the body's tensors are also found under."""
        return {**inside(f"{self.blocks}.*", self.other_block_names, "blk.*"), **self.body_names()}

    def roles(self) -> set[str]:
        names = [*self.body_names().values(), *self.prediction_names.values()]
        return {split_name(name)[1] for name in names}

    @abstractmethod
    def required_tensors(self) -> Iterable[str]:
        """Names tensors that show each block to be there, and of the kind that the keys state."""

    def prepared(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Does to the body's tensors what no table or change can say. They have their saved names."""
        return tensors

    def changes(self) -> Changes:
        """Lists what is done to each tensor once it has its GGUF name."""
        return {}

    def cuts(self) -> dict[str, Cut]:
        """Lists the fused tensors, by role. A cut follows its changes, and precedes those of its pieces."""
        return {}

    def extra_tensors(self) -> Iterator[Tensor]:
        """Yields the tensors that come from the config, and not from the source's weights."""
        yield from ()

    def layer_types(self, *known: str, default: Sequence[str] | None = None) -> list[str]:
        types = self.settings.values.get("layer_types", default)
        if not isinstance(types, list) or len(types) != self.layers or any(t not in known for t in types):
            raise invalid("layer_types")
        if set(types) == {"full_attention"} and len(known) > 1:
            # It fails on the cache for the other kind, which would be empty.
            raise unsupported("full attention in every layer")
        return types

    def full_attention_period(self, other: str, usual: int, *, is_full_first: bool = False) -> int:
        """Finds the N for which every Nth layer has full attention.

        llama.cpp can express no other pattern.
        """

        def pattern(period: int) -> list[str]:
            return periodic_layers(self.layers, period, other, is_full_first=is_full_first)

        types = self.layer_types(other, "full_attention", default=pattern(usual))
        for period in (usual, *range(1, self.layers + 2)):
            if pattern(period) == types:
                return period
        raise unsupported("layer_types that follow no fixed period")


def text_config_of(config: ModelConfig) -> ModelConfig:
    return config.section("text_config") if "text_config" in config.values else config


def periodic_layers(layers: int, period: int, other: str, *, is_full_first: bool = False) -> list[str]:
    """Gives the `layer_types` in which the last layer of each period has full attention, or the first."""
    full = 0 if is_full_first else period - 1
    return ["full_attention" if layer % period == full else other for layer in range(layers)]


def layers_of(stored: StoredModel) -> int:
    """Counts a GGUF's blocks, without those for multi-token prediction."""
    layers = stored.get(Keys.LLM.BLOCK_COUNT) - stored.get(Keys.LLM.NEXTN_PREDICT_LAYERS, 0)
    return ModelConfig({"num_hidden_layers": layers}).count("num_hidden_layers", most=MAX_LAYERS)
