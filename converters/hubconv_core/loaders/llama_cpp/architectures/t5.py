"""T5, with its decoder or as an encoder alone."""

from collections.abc import Iterable, Mapping
from typing import ClassVar

from gguf import Keys

from hubconv_core.errors import HubconvError
from hubconv_core.loaders.llama_cpp.architecture import GELUS, Architecture, Changes, Head
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama_like import RMS_NORM
from hubconv_core.loaders.llama_cpp.changes import Affine
from hubconv_core.loaders.llama_cpp.model_config import MAX_LAYERS, ModelConfig, unsupported
from hubconv_core.loaders.llama_cpp.name_table import Names, inside, weights
from hubconv_core.loaders.llama_cpp.stated import Count, ModelKeys, Setting, Settings, StoredModel
from hubconv_core.loaders.llama_cpp.tokenizer.vocabulary import TokenizerRules
from hubconv_core.models.placement import class_in
from hubconv_core.tensor import Tensor

_ATTENTION = {"q": "q", "k": "k", "v": "v", "o": "o", "relative_attention_bias": "rel_b"}
_FEED_FORWARD = {"wi": "ffn_up", "wi_0": "ffn_gate", "wi_1": "ffn_up", "wo": "ffn_down"}
_GATED = "gated-gelu"


def _attention(layer: str, module: str, role: str) -> dict[str, str]:
    modules = {f"{module}.{saved}": f"{role}_{piece}" for saved, piece in _ATTENTION.items()}
    return inside(layer, weights(modules | {"layer_norm": f"{role}_norm"}))


def _stack(module: str, prefix: str, layers: Names, feed_forward: str, *, is_gated: bool) -> dict[str, str]:
    used = {saved: role for saved, role in _FEED_FORWARD.items() if saved != ("wi" if is_gated else "wi_1")}
    block = {
        **_attention("layer.0", "SelfAttention", "attn"),
        **layers,
        **inside(f"{feed_forward}.DenseReluDense", weights(used)),
        **weights({f"{feed_forward}.layer_norm": "ffn_norm"}),
    }
    return inside(
        module, inside("block.*", block, "blk.*") | weights({"final_layer_norm": "output_norm"}), prefix
    )


class T5Encoder(Architecture):
    kind = "t5encoder"
    body = ""
    outer_names = weights({"shared": "token_embd"})
    block_names = {}
    unused = r"(decoder|lm_head)\..*"
    head = Head.NONE
    tokenizer_rules = TokenizerRules(may_lose_bytes=True)
    own_setting_names = {
        "num_hidden_layers": ("num_layers", "num_hidden_layers"),
        "hidden_size": ("d_model", "hidden_size"),
        "num_attention_heads": ("num_heads", "num_attention_heads"),
        "intermediate_size": ("d_ff",),
        "max_position_embeddings": ("n_positions",),
        "rms_norm_eps": ("layer_norm_epsilon",),
    }
    defaults = {
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-6,
        "relative_attention_num_buckets": 32,
        "feed_forward_proj": "relu",
    }
    assumes = {"relative_attention_max_distance": 128, "feed_forward_proj": ("relu", _GATED)}
    stated: ClassVar[Mapping[str, Setting]] = {
        **RMS_NORM,
        Keys.Attention.KEY_LENGTH: Count("d_kv"),
        Keys.Attention.VALUE_LENGTH: Count("d_kv"),
        Keys.Attention.REL_BUCKETS_COUNT: Count("relative_attention_num_buckets"),
    }

    fixed_keys: ClassVar[ModelKeys] = {Keys.Attention.CAUSAL: False}
    # Otherwise the first block's position bias serves them all.
    has_bias_in_every_block: ClassVar[bool] = False

    def __init__(self, settings: ModelConfig) -> None:
        super().__init__(settings)
        # transformers derives these two, and takes a config's word if it states them.
        self.settings.require("dense_act_fn", *(GELUS if self.is_gated else ["relu"]))
        self.settings.require("is_gated_act", self.is_gated)

    @property
    def is_gated(self) -> bool:
        return self.settings.values.get("feed_forward_proj") == _GATED

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        if stored.has("enc.blk.1.attn_rel_b.weight") and not cls.has_bias_in_every_block:
            raise HubconvError("It has position biases in every block.")
        kind = _GATED if stored.has("ffn_gate.weight") else "relu"
        return super().restored_settings(stored) | {"feed_forward_proj": kind}

    def body_names(self) -> Names:
        return {**self.outer_names, **_stack("encoder", "enc", {}, "layer.1", is_gated=self.is_gated)}

    def required_tensors(self) -> Iterable[str]:
        return [f"enc.blk.{layer}.ffn_down.weight" for layer in range(self.layers)]

    def prepared(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Keeps one embedding, of which a checkpoint may hold up to three copies, or any one."""
        copies = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
        rest = {name: each for name, each in tensors.items() if name not in copies}
        if present := [name for name in copies if name in tensors]:
            rest["shared.weight"] = tensors[present[0]]
        return rest


class T5(T5Encoder):
    kind = "t5"
    head_names = names.LM_HEAD
    # The first releases have this bias, which nothing reads.
    unused = r".*EncDecAttention\.relative_attention_bias\.weight"
    head = Head.OWN_OR_EMBEDDING
    assumes = {**T5Encoder.assumes, "is_encoder_decoder": True}
    fixed_keys = {}
    defaults = {**T5Encoder.defaults, "decoder_start_token_id": 0, "tie_word_embeddings": True}
    stated = {
        **T5Encoder.stated,
        Keys.LLM.DECODER_START_TOKEN_ID: Count("decoder_start_token_id", least=0, absent=0),
    }

    @property
    def _decoder_layers(self) -> int:
        return self.settings.count("num_decoder_layers", self.layers, most=MAX_LAYERS)

    def keys(self) -> ModelKeys:
        if self._decoder_layers > self.layers:
            raise unsupported("more layers in the decoder than in the encoder")
        return super().keys() | {Keys.LLM.DECODER_BLOCK_COUNT: self._decoder_layers}

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        layers = stored.get(Keys.LLM.DECODER_BLOCK_COUNT, settings["num_hidden_layers"])
        return settings | {"num_decoder_layers": layers}

    def body_names(self) -> Names:
        crossing = _attention("layer.1", "EncDecAttention", "cross_attn")
        return {
            **super().body_names(),
            **_stack("decoder", "dec", crossing, "layer.2", is_gated=self.is_gated),
        }

    def required_tensors(self) -> Iterable[str]:
        decoder = [f"dec.blk.{layer}.ffn_down.weight" for layer in range(self._decoder_layers)]
        return [*super().required_tensors(), *decoder]

    def scales_output(self) -> bool:
        """Tells whether transformers divides the decoder's output by the root of the width."""
        stated = self.settings.values
        return bool(stated.get("scale_decoder_outputs", stated.get("tie_word_embeddings")))

    def changes(self) -> Changes:
        # llama.cpp has no such step, so it goes into the last norm.
        return {"dec.output_norm": [Affine(scale=self.width**-0.5)]} if self.scales_output() else {}


class Mt5Encoder(T5Encoder):
    defaults = {**T5Encoder.defaults, "feed_forward_proj": _GATED}


class Mt5(T5):
    defaults = {**T5.defaults, "feed_forward_proj": _GATED}

    def scales_output(self) -> bool:
        return False


class Umt5Encoder(Mt5Encoder):
    has_bias_in_every_block = True


class Umt5(T5):
    defaults = Mt5.defaults
    has_bias_in_every_block = True


def is_only_an_encoder(config: ModelConfig) -> bool:
    return class_in(config.values).endswith("EncoderModel")
