"""LFM2-Audio: an LFM2 language model with three companions, which hear and speak."""

from typing import Self

from gguf import Keys

from hubconv_core.errors import HubconvError
from hubconv_core.loaders.llama_cpp.architectures.lfm2 import Lfm2
from hubconv_core.loaders.llama_cpp.architectures.lfm2_audio_encoder import encoder_checkpoint
from hubconv_core.loaders.llama_cpp.architectures.lfm2_audio_vocoder import vocoder_checkpoint
from hubconv_core.loaders.llama_cpp.checkpoint import body_tensors, language_model_checkpoint
from hubconv_core.loaders.llama_cpp.companion import Companion
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.loaders.llama_cpp.name_table import with_biases
from hubconv_core.loaders.llama_cpp.own_tensors import own_tensors
from hubconv_core.loaders.llama_cpp.stated import ModelKeys
from hubconv_core.loaders.llama_cpp.tensor_names import with_gguf_names
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Model, Part
from hubconv_core.tensor import Checkpoint

_DETOKENIZER_FOLDER = "audio_detokenizer"


def _detokenizer(model: Model) -> Part:
    for part in model.set_aside:
        if part.folder == _DETOKENIZER_FOLDER:
            return part
    raise HubconvError(
        f"{model.name} has no {_DETOKENIZER_FOLDER}/ with weights, which speech output needs. Releases that "
        "decode with Mimi lack it.",
        Phrase("Use an LFM2.5-Audio release, or convert --component=backbone and --component=mmproj."),
    )


def _audio_tokenizer(_main: Part, model: Model) -> Checkpoint:
    """Gives the second, small LFM2, which turns audio codes into spectra."""
    part = _detokenizer(model)
    settings = ModelConfig(part.config)
    architecture = Lfm2Audio(settings)
    tensors = body_tensors(own_tensors(part.checkpoint.tensors, architecture).body, architecture)
    linear = {name: each for name, each in part.checkpoint.tensors.items() if name.startswith("lin.")}
    tensors |= with_gguf_names(linear, with_biases({"lin": "dense_2"}), architecture.kind)
    keys: ModelKeys = {
        Keys.Attention.SLIDING_WINDOW: settings.count("sliding_window"),
        Keys.LLM.EMBEDDING_LENGTH_OUT: settings.count("output_size"),
    }
    return language_model_checkpoint(tensors, architecture, keys, {Keys.Tokenizer.MODEL: "none"})


class Lfm2Audio(Lfm2):
    body = "lfm"
    companions = (
        Companion(name="mmproj", build=lambda main, _model: encoder_checkpoint(main)),
        Companion(
            name="vocoder",
            build=lambda main, model: vocoder_checkpoint(main, _detokenizer(model)),
            quantizes_every_matrix=True,
        ),
        Companion(name="tokenizer", build=_audio_tokenizer, is_language_model=True),
    )

    @classmethod
    def from_config(cls, config: ModelConfig) -> Self:
        return cls(config.section("lfm"))
