"""LFM2-Audio's vocoder: a component with no folder, drawn from the model and its detokenizer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.families.family import Family
from hubconv_core.families.recognition import Match
from hubconv_core.source.model import Model, Part
from hubconv_core.source.weight_sets import WeightSet
from hubconv_core.tensor import Checkpoint, Tensor
from hubconv_core.transforms.views import by_new_name

COMPONENT = "vocoder"
DETOKENIZER_FOLDER = "audio_detokenizer"
_FAMILY = Family(title="LFM2-Audio vocoder")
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


def is_lfm2_audio(config: Mapping[str, Any]) -> bool:
    return config.get("architectures") == ["Lfm2AudioForConditionalGeneration"]


def is_vocoder(part: Part) -> bool:
    return part.match.family is _FAMILY


def as_vocoder(model: Model, detokenizer: WeightSet | None) -> Model:
    (main,) = model.primary_parts
    if detokenizer is None:
        raise HubconvError(
            f"{model.name} has no {DETOKENIZER_FOLDER}/ with weights, which the vocoder needs. Releases that "
            "decode with Mimi lack it: use an LFM2.5-Audio release."
        )
    own = [tensor for name, tensor in main.checkpoint.tensors.items() if name.startswith(_FROM_MODEL)]
    own += [t for name, t in detokenizer.checkpoint.tensors.items() if not name.startswith(("lfm", "lin"))]
    # The full name is too long for ggml.
    tensors = by_new_name((tensor.name.replace("bounded_attention", "attention"), tensor) for tensor in own)
    part = replace(main, match=Match(_FAMILY), checkpoint=Checkpoint(_completed(tensors, main.config), {}))
    beside = Part(detokenizer, DETOKENIZER_FOLDER, Match(_FAMILY), False, Checkpoint({}, {}), {})
    return replace(model, parts=(part, beside))


def _completed(tensors: dict[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """`save_model` keeps one name of each tied pair, and the runner wants both."""
    depthformer = config.get("depthformer")
    layers, codebooks = _count(depthformer, "layers"), _count({"codebooks": 8, **config}, "codebooks")
    tied = {f"depth_embeddings.{number}": (depthformer or {}).get("tie", True) for number in range(codebooks)}
    tied["audio_embedding"] = config.get("tie_audio_embeddings", False)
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
            f"The vocoder needs {some_of(missing)}, which the source lacks. Download it again."
        )
    return tensors


def vocoder_fields(part: Part) -> dict[str, str | int]:
    config = part.config
    return {
        "general.architecture": _ARCHITECTURE,
        "depthformer_n_layer": _count(config.get("depthformer"), "layers"),
        "depthformer_n_embd": _count(config.get("depthformer"), "dim"),
        **{
            key: _count(config, key) for key in ("interleaved_n_text", "interleaved_n_audio") if key in config
        },
    }


def _count(section: object, key: str) -> int:
    value = section.get(key) if isinstance(section, Mapping) else None
    if type(value) is not int or not 0 < value <= 65536:
        raise HubconvError(
            f"config.json has no valid {key} for the vocoder's depthformer. Restore it from the release."
        )
    return value
