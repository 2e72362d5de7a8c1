"""BERT and the encoders after it, which llama.cpp runs to embed or to score a text."""

from collections.abc import Iterable, Mapping

from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import GELUS, Architecture, Head
from hubconv_core.loaders.llama_cpp.architectures.llama_like import (
    LAYER_NORM,
    SLIDING,
    LlamaLike,
    WithTwoRopes,
    restored_layer_types,
)
from hubconv_core.loaders.llama_cpp.changes import check_length
from hubconv_core.loaders.llama_cpp.name_table import weights, with_biases
from hubconv_core.loaders.llama_cpp.stated import Count, ModelKeys, Settings, StoredModel
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import some_rows

_EMBEDDINGS = {
    **weights(
        {"embeddings.word_embeddings": "token_embd", "embeddings.token_type_embeddings": "token_types"}
    ),
    **with_biases({"embeddings.LayerNorm": "token_embd_norm"}),
}
_POSITIONS = weights({"embeddings.position_embeddings": "position_embd"})
_BUFFERS = r"embeddings\.(position_ids|token_type_ids)"
_NOT_CAUSAL: ModelKeys = {Keys.Attention.CAUSAL: False}


class _Encoder(Architecture):
    head = Head.NONE
    stated = LAYER_NORM
    fixed_keys = _NOT_CAUSAL

    def required_tensors(self) -> Iterable[str]:
        return [f"blk.{layer}.ffn_down.weight" for layer in range(self.layers)]


class Bert(_Encoder):
    kind = "bert"
    body = "bert"
    blocks = "encoder.layer"
    outer_names = _EMBEDDINGS | _POSITIONS
    block_names = with_biases(
        {
            "attention.self.query": "attn_q",
            "attention.self.key": "attn_k",
            "attention.self.value": "attn_v",
            "attention.output.dense": "attn_output",
            "attention.output.LayerNorm": "attn_output_norm",
            "intermediate.dense": "ffn_up",
            "output.dense": "ffn_down",
            "output.LayerNorm": "layer_output_norm",
        }
    )
    # llama.cpp's head has a place for the pooler, without which the scores are wrong.
    classifier_names = with_biases({"pooler.dense": "cls", "classifier": "cls.output"})
    head_in_body = ("pooler.",)
    unused = rf"{_BUFFERS}|cls\..*"
    defaults = {"layer_norm_eps": 1e-12, "type_vocab_size": 2}
    assumes = {
        "hidden_act": GELUS,
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
    }
    stated = {**LAYER_NORM, Keys.Tokenizer.TOKEN_TYPE_COUNT: Count("type_vocab_size")}

    def prepared(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Gives the norms of the first releases, which came from TensorFlow, today's names."""
        return {
            name.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
                "LayerNorm.beta", "LayerNorm.bias"
            ): each
            for name, each in tensors.items()
        }


class Roberta(Bert):
    body = "roberta"
    classifier_names = with_biases({"classifier.dense": "cls", "classifier.out_proj": "cls.output"})
    unused = rf"{_BUFFERS}|(lm_head|pooler)\..*"

    @property
    def _first_position(self) -> int:
        """Gives the row of the first token's position. It follows that of the padding token."""
        return self.settings.count("pad_token_id", 1, least=0) + 1

    def context_length(self) -> int:
        return (
            self.settings.count("max_position_embeddings", least=self._first_position + 1)
            - self._first_position
        )

    def prepared(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        tensors = dict(super().prepared(tensors))
        (name,) = _POSITIONS
        if name in tensors:
            rows = self.settings.count("max_position_embeddings")
            check_length(tensors[name], 0, rows)
            tensors[name] = some_rows(name, tensors[name], range(self._first_position, rows))
        return tensors


class DistilBert(Bert):
    body = "distilbert"
    blocks = "transformer.layer"
    block_names = with_biases(
        {
            **{f"attention.{each}_lin": f"attn_{each}" for each in "qkv"},
            "attention.out_lin": "attn_output",
            "sa_layer_norm": "attn_output_norm",
            "ffn.lin1": "ffn_up",
            "ffn.lin2": "ffn_down",
            "output_layer_norm": "layer_output_norm",
        }
    )
    # Its classifier has a ReLU, where llama.cpp has a tanh.
    classifier_names = {}
    unused = rf"{_BUFFERS}|vocab_(transform|layer_norm|projector)\..*"
    own_setting_names = {
        "num_hidden_layers": ("n_layers", "num_hidden_layers"),
        "hidden_size": ("dim", "hidden_size"),
        "num_attention_heads": ("n_heads", "num_attention_heads"),
        "intermediate_size": ("hidden_dim",),
        "layer_norm_eps": (),
        "type_vocab_size": (),
    }
    defaults = {"layer_norm_eps": 1e-12, "type_vocab_size": 1}
    assumes = {"activation": GELUS}


class NomicBert(LlamaLike):
    kind = "nomic-bert"
    body = "nomic_bert"
    blocks = "encoder.layers"
    outer_names = {
        **weights(
            {"embeddings.word_embeddings": "token_embd", "embeddings.token_type_embeddings": "token_types"}
        ),
        **with_biases({"emb_ln": "token_embd_norm"}),
    }
    block_names = {
        **weights({"attn.Wqkv": "attn_qkv", "attn.out_proj": "attn_output"}),
        **weights({"mlp.fc11": "ffn_up", "mlp.fc12": "ffn_gate", "mlp.fc2": "ffn_down"}),
        **with_biases({"norm1": "attn_output_norm", "norm2": "layer_output_norm"}),
    }
    head_names = {}
    unused = rf"{_BUFFERS}|(cls|pooler)\..*|{LlamaLike.unused}"
    head = Head.NONE
    # The releases have GPT-2's names for these.
    own_setting_names = {
        "num_hidden_layers": ("num_hidden_layers", "n_layer"),
        "hidden_size": ("hidden_size", "n_embd"),
        "num_attention_heads": ("num_attention_heads", "n_head"),
        "intermediate_size": ("intermediate_size", "n_inner"),
        "max_position_embeddings": ("max_position_embeddings", "max_trained_positions"),
        "layer_norm_eps": ("layer_norm_eps", "layer_norm_epsilon"),
        "rope_theta": ("rope_theta", "rotary_emb_base"),
        "num_key_value_heads": (),
    }
    defaults = {
        "max_position_embeddings": 2048,
        "layer_norm_eps": 1e-12,
        "rope_theta": 1e3,
        "type_vocab_size": 2,
    }
    assumes = {
        "hidden_act": "silu",
        "activation_function": "swiglu",
        "rotary_emb_fraction": 1.0,
        "rotary_emb_interleaved": False,
        "prenorm": False,
        "causal": False,
        "moe_every_n_layers": 0,
    }
    stated = {Keys.Tokenizer.TOKEN_TYPE_COUNT: Count("type_vocab_size")}
    fixed_keys = _NOT_CAUSAL
    norm = LAYER_NORM
    has_free_head_size = False


class ModernBert(WithTwoRopes):
    kind = "modern-bert"
    outer_names = weights(
        {
            "embeddings.tok_embeddings": "token_embd",
            "embeddings.norm": "token_embd_norm",
            "final_norm": "output_norm",
        }
    )
    block_names = weights(
        {
            "attn_norm": "attn_norm",
            "attn.Wqkv": "attn_qkv",
            "attn.Wo": "attn_output",
            "mlp_norm": "ffn_norm",
            "mlp.Wi": "ffn_up",
            "mlp.Wo": "ffn_down",
        }
    )
    head_names = {}
    classifier_names = {
        **weights({"head.dense": "cls", "head.norm": "cls.norm"}),
        **with_biases({"classifier": "cls.output"}),
    }
    # Only recent builds of llama.cpp can be told to score the first token, and others would take the mean.
    classifier_assumes = {
        "classifier_pooling": "mean",
        "classifier_activation": "gelu",
        "classifier_bias": False,
    }
    unused = r"decoder\.(weight|bias)"
    head = Head.NONE
    own_setting_names = {
        "layer_norm_eps": ("norm_eps",),
        "rope_theta": ("global_rope_theta",),
        "rope_local_base_freq": ("local_rope_theta",),
        "sliding_window": ("local_attention",),
        "num_key_value_heads": (),
        "head_dim": (),
    }
    defaults = {
        "rope_theta": 160000.0,
        "rope_local_base_freq": 1e4,
        "sliding_window": 128,
        "classifier_pooling": "cls",
    }
    assumes = {"hidden_activation": GELUS, "attention_bias": False, "mlp_bias": False, "norm_bias": False}
    fixed_keys = _NOT_CAUSAL
    norm = LAYER_NORM
    rope_types = ("default",)

    def window_keys(self) -> ModelKeys:
        usual = self.settings.count("global_attn_every_n_layers", 3)
        return super().window_keys() | {
            Keys.Attention.SLIDING_WINDOW: self.settings.count("sliding_window"),
            Keys.Attention.SLIDING_WINDOW_PATTERN: self.full_attention_period(
                SLIDING, usual, is_full_first=True
            ),
        }

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        pattern = stored.get(Keys.Attention.SLIDING_WINDOW_PATTERN, 3)
        return settings | {
            "sliding_window": stored.get(Keys.Attention.SLIDING_WINDOW),
            "layer_types": restored_layer_types(pattern, settings["num_hidden_layers"], is_full_first=True),
        }
