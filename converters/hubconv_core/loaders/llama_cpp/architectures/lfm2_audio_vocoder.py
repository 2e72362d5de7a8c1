"""LFM2-Audio's vocoder, drawn from the model and its detokenizer.

Its tensors are those that tools/liquid-audio/decoder.cpp loads, in llama.cpp's pull request 18641.
"""

from dataclasses import replace

from gguf import Keys

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats import gguf
from hubconv_core.loaders.llama_cpp.model_config import MAX_LAYERS, ModelConfig
from hubconv_core.source.model import Part
from hubconv_core.tensor import Checkpoint, Tensor
from hubconv_core.tensor_views import by_new_name

_FROM_MODEL = ("depthformer", "depth_embeddings", "depth_linear", "audio_embedding")
# The runner ignores it; llama.cpp shows it to whoever loads the file as a language model.
_ARCHITECTURE = "this model cannot be used as LLM, use it via --model-vocoder in TTS examples"
_LAYER_WEIGHTS = (
    "operator_norm",
    "operator.qkv_proj",
    "operator.out_proj",
    "operator.attention.q_layernorm",
    "operator.attention.k_layernorm",
    "ffn_norm",
    "feed_forward.w1",
    "feed_forward.w2",
    "feed_forward.w3",
)


def vocoder_checkpoint(main: Part, detokenizer: Part) -> Checkpoint:
    config = ModelConfig(main.config)
    depthformer = config.section("depthformer")
    keys: dict[str, gguf.Value] = {
        Keys.General.ARCHITECTURE: _ARCHITECTURE,
        "depthformer_n_layer": depthformer.count("layers"),
        "depthformer_n_embd": depthformer.count("dim"),
        **{
            key: config.count(key)
            for key in ("interleaved_n_text", "interleaved_n_audio")
            if key in config.values
        },
    }
    own = [tensor for name, tensor in main.checkpoint.tensors.items() if name.startswith(_FROM_MODEL)]
    own += [t for name, t in detokenizer.checkpoint.tensors.items() if not name.startswith(("lfm", "lin"))]
    # The full name is too long for ggml.
    tensors = by_new_name((tensor.name.replace("bounded_attention", "attention"), tensor) for tensor in own)
    return Checkpoint(_completed(tensors, config), {}, gguf.fields_of(keys))


def _completed(tensors: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Restores tied tensors, and refuses a vocoder that lacks any other.

    `save_model` keeps one name of each tied pair, and the runner wants both.
    """
    depthformer = config.section("depthformer")
    layers = depthformer.count("layers", most=MAX_LAYERS)
    codebooks = config.count("codebooks", 8, most=1024)
    tied = {f"depth_embeddings.{number}": depthformer.values.get("tie", True) for number in range(codebooks)}
    tied["audio_embedding"] = config.values.get("tie_audio_embeddings", False)
    for module in [module for module, is_tied in tied.items() if is_tied]:
        pair = [f"{module}.embedding.weight", f"{module}.to_logits.weight"]
        for name, other in (pair, pair[::-1]):
            if name not in tensors and other in tensors:
                tensors[name] = replace(tensors[other], name=name)
    needed = [
        f"depthformer.layers.{layer}.{name}.weight" for layer in range(layers) for name in _LAYER_WEIGHTS
    ]
    needed += [
        f"{module}.{name}.weight" for module in tied for name in ("embedding", "embedding_norm", "to_logits")
    ]
    needed += ["depth_linear.weight", "depth_linear.bias", "emb.emb.weight"]
    if missing := [name for name in needed if name not in tensors]:
        raise HubconvError(
            f"The vocoder needs {some_of(missing)}, which the source lacks.", "Download it again."
        )
    return tensors
