"""LFM2-Audio: an LFM2 language model with three companions, which hear and speak."""

from dataclasses import replace
from typing import Self

from gguf import Keys

from hubconv_core.errors import HubconvError
from hubconv_core.loaders.llama_cpp.architecture import ModelKeys
from hubconv_core.loaders.llama_cpp.architectures.lfm2 import Lfm2
from hubconv_core.loaders.llama_cpp.architectures.lfm2_audio_encoder import encoder_checkpoint
from hubconv_core.loaders.llama_cpp.architectures.lfm2_audio_vocoder import vocoder_checkpoint
from hubconv_core.loaders.llama_cpp.checkpoint import language_model_checkpoint, model_fields
from hubconv_core.loaders.llama_cpp.companion import Companion
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Model, Part
from hubconv_core.tensor import Checkpoint, Tensor

_DETOKENIZER_FOLDER = "audio_detokenizer"


def _decoder_tensors(part: Part) -> dict[str, Tensor]:
    tensors = part.checkpoint.tensors
    return {
        f"model{name.removeprefix('lfm')}": each for name, each in tensors.items() if name.startswith("lfm.")
    }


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
    tensors = _decoder_tensors(part)
    for name, tensor in part.checkpoint.tensors.items():
        if name.startswith("lin."):
            tensors[f"dense_2_out{name.removeprefix('lin')}"] = tensor
    architecture = Lfm2(settings)
    checkpoint = language_model_checkpoint(tensors, architecture, None)
    keys: ModelKeys = {
        Keys.Attention.SLIDING_WINDOW: settings.count("sliding_window"),
        Keys.LLM.EMBEDDING_LENGTH_OUT: settings.count("output_size"),
    }
    return replace(checkpoint, fields={**checkpoint.fields, **model_fields(architecture, keys)})


class Lfm2Audio(Lfm2):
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

    def own_tensors(self, part: Part, *, needs_head: bool = True) -> dict[str, Tensor]:
        return _decoder_tensors(part)
