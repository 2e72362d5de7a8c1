"""Qwen4Exp: Qwen 3.5 with hyper-connections, sparse attention and a table of n-grams."""

import re
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from gguf import Keys

from hubconv_core.errors import HubconvError
from hubconv_core.formats.gguf import Value
from hubconv_core.loaders.llama_cpp.architecture import Changes, periodic_layers, text_config_of
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.qwen import WITH_SHARED_EXPERT
from hubconv_core.loaders.llama_cpp.architectures.qwen_linear import LINEAR, QWEN35_ATTENTION, Qwen35Moe
from hubconv_core.loaders.llama_cpp.changes import (
    Cut,
    Reshaped,
)
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig, unsupported
from hubconv_core.loaders.llama_cpp.name_table import inside, weights
from hubconv_core.loaders.llama_cpp.stated import (
    Count,
    ModelKeys,
    Settings,
    StoredModel,
)
from hubconv_core.strided_views import interleaved
from hubconv_core.tensor import Reader, Tensor
from hubconv_core.tensor_views import stacked

_INDEXED = "indexed_attention"
_TABLE = re.compile(r"layers\.\d+\.ple\.ple_embedding\.(.+)")
_SHARD = re.compile(r"ngram_embedding\.shard_(\d{1,4})\.weight")
_HASH_CONSTANTS = {
    "layer_multipliers": "{arch}.ple.layer_multipliers",
    "ngram_heads_offsets": "{arch}.ple.head_offsets",
    "ngram_heads_vocab_sizes": "{arch}.ple.head_vocab_sizes",
}
_MAX_CONSTANTS = 64
_NGRAM_LAYER = {
    "key_proj": "ple_key",
    "value_proj": "ple_value",
    "conv1d": "ple_conv1d",
    **{f"norm_{each}": f"ple_norm_{each}" for each in ("key", "query", "conv")},
}
_INDEXER = {
    "index_qk_proj": "indexer.qk_proj",
    "q_layernorm": "indexer.q_norm",
    "k_layernorm": "indexer.k_norm",
}


def _hyper_connection(module: str, role: str) -> dict[str, str]:
    pieces = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
    return weights({f"{module}.{saved}": f"{role}_{piece}" for saved, piece in pieces.items()})


class Qwen4Exp(Qwen35Moe):
    kind = "qwen4exp"
    outer_names = {
        **names.EMBEDDING,
        **_hyper_connection("hyper_connection_mixer", "output_hc"),
        **weights({"ngram_table": "per_layer_token_embd"}),
    }
    block_names = {
        **QWEN35_ATTENTION,
        **WITH_SHARED_EXPERT,
        **_hyper_connection("attn_hyper_connection", "hc_attn"),
        **_hyper_connection("mlp_hyper_connection", "hc_ffn"),
        **weights({"attn_hyper_connection.block_inject_weight": "hc_attn_inject"}),
        **weights({"mlp_hyper_connection.block_inject_weight": "hc_ffn_inject"}),
        **inside("self_attn.indexer", weights(_INDEXER)),
        **inside("ple", weights(_NGRAM_LAYER)),
    }
    prediction_names = Qwen35Moe.prediction_names | _hyper_connection(
        "mtp.hyper_connection_mixer", "nextn.hc_head"
    )
    defaults = {
        **Qwen35Moe.defaults,
        "partial_rotary_factor": 1.0,
        "output_gate_type": "silu",
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ple_conv_kernel_size": 4,
    }
    assumes = {**Qwen35Moe.assumes, "norm_topk_prob": True, "indexer_kv_heads": 1}
    stated = {
        **Qwen35Moe.stated,
        "{arch}.hyper_connection.count": Count("hc_count", least=2),
        "{arch}.hyper_connection.low_rank": Count("hc_lowrank"),
        Keys.Attention.Indexer.HEAD_COUNT: Count("indexer_n_heads"),
        Keys.Attention.Indexer.KEY_LENGTH: Count("indexer_head_dim"),
        Keys.Attention.Indexer.TOP_K: Count("indexer_budget"),
    }

    def __init__(self, settings: ModelConfig) -> None:
        super().__init__(settings)
        if self.settings.values.get("output_gate_type") != "sigmoid":
            raise unsupported("an output_gate_type other than sigmoid")
        self._table_keys: ModelKeys = {}

    @classmethod
    def from_config(cls, config: ModelConfig) -> Self:
        return cls(text_config_of(config).over({"image_token_id": config.values.get("image_token_id")}))

    def layer_types(self, *known: str, default: Sequence[str] | None = None) -> list[str]:
        types = super().layer_types(*known, _INDEXED, default=default)
        return ["full_attention" if kind == _INDEXED else kind for kind in types]

    def keys(self) -> ModelKeys:
        ratio = self.settings.count("indexer_compress_ratio", least=2)
        period = self.full_attention_period(LINEAR, self.settings.count("full_attention_interval", 4))
        ratios = [0 if kind == LINEAR else ratio for kind in periodic_layers(self.layers, period, LINEAR)]
        ratios += [ratio] * self.prediction_layers
        return super().keys() | {"{arch}.attention.compress_ratios": ratios} | self._table_keys

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        if stored.has("per_layer_token_embd.weight"):
            raise HubconvError(
                "The GGUF does not say how its table of n-grams was laid out, which transformers must know.",
                "Convert the original model.",
            )
        ratio = stored.largest("{arch}.attention.compress_ratios")
        return super().restored_settings(stored) | {
            "indexer_compress_ratio": ratio,
            "output_gate_type": "sigmoid",
        }

    def prepared(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        table = {found[1]: each for name, each in tensors.items() if (found := _TABLE.fullmatch(name))}
        rest = {name: each for name, each in tensors.items() if not _TABLE.fullmatch(name)}
        if table:
            rest["ngram_table.weight"] = joined_table = _joined_table(table)
            self._table_keys = self._keys_of_table(table, joined_table.shape[1])
        module = f"{self.blocks}.{self.layers}.mtp"
        halves = [f"{module}.fc_embedding.weight", f"{module}.fc_hidden.weight"]
        if all(name in rest and rest[name].shape == (self.width, self.width) for name in halves):
            pieces = [rest.pop(name) for name in halves]
            shape = (self.width, 2 * self.width)
            rest[f"{module}.fc.weight"] = interleaved(pieces[0].name, shape, pieces, self.width)
        return rest

    def changes(self) -> Changes:
        kernel = self.settings.count("ple_conv_kernel_size")
        return super().changes() | {"ple_conv1d": [Reshaped(saved=(-1, 1, kernel), in_gguf=(-1, kernel))]}

    def cuts(self) -> dict[str, Cut]:
        shares = {"indexer.q_proj": self.settings.count("indexer_n_heads"), "indexer.k_proj": 1}
        return super().cuts() | {"indexer.qk_proj": Cut(shares)}

    def _keys_of_table(self, table: Mapping[str, Tensor], width: int) -> ModelKeys:
        settings = self.settings
        settings.require("ple_embed_dim", self.width)
        layers = settings.counts("ple_layer_ids", most=self.layers)
        if len(layers) != 1:
            raise unsupported("a table of n-grams in more than one layer")
        ends = settings.values.get("eos_token_id")
        end = ModelConfig({"eos_token_id": ends[0] if isinstance(ends, list) and ends else ends})
        keys: ModelKeys = {
            # The config counts these layers from 1.
            "{arch}.ple.layers": [layers[0] - 1],
            "{arch}.ple.ngram_size": settings.count("ngram_size"),
            "{arch}.ple.heads_per_ngram": settings.count("heads_per_ngram"),
            "{arch}.ple.conv_kernel": settings.count("ple_conv_kernel_size"),
            "{arch}.ple.eos_token_id": end.count("eos_token_id", least=0),
            Keys.LLM.EMBD_LENGTH_PER_LAYER_INP: width,
        }
        if "image_token_id" in settings.values:
            keys["{arch}.ple.image_token_id"] = settings.count("image_token_id", least=0)
        return keys | {key: _hash_constants(table, name) for name, key in _HASH_CONSTANTS.items()}


def _joined_table(table: Mapping[str, Tensor]) -> Tensor:
    shards = {int(found[1]): each for name, each in table.items() if (found := _SHARD.fullmatch(name))}
    if "ngram_embedding.weight" in table:
        shards = {0: table["ngram_embedding.weight"]}
    widths = {shard.shape[1:] for shard in shards.values()}
    if not shards or max(shards) >= len(shards) or len(widths) > 1 or len(min(widths)) != 1:
        raise HubconvError("The table of n-grams is incomplete.", "Download the model again.")
    return stacked(shards[0].name, [shards[number] for number in range(len(shards))])


def _hash_constants(table: Mapping[str, Tensor], name: str) -> Value:
    tensor = table.get(name)
    if tensor is None or tensor.dtype != "I64" or tensor.count > _MAX_CONSTANTS:
        raise HubconvError(
            f"The table of n-grams has no {name} of 64-bit integers.", "Convert the original model."
        )
    return Reader().whole(tensor).view(np.uint64)
