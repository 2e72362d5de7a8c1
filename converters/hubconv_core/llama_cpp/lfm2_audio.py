"""The four files of an LFM2-Audio release."""

from collections.abc import Mapping
from dataclasses import replace

from hubconv_core.errors import HubconvError
from hubconv_core.formats import gguf
from hubconv_core.llama_cpp.architectures.lfm2 import Lfm2
from hubconv_core.llama_cpp.language_model import decoder_checkpoint
from hubconv_core.llama_cpp.lfm2_encoder import encoder_checkpoint
from hubconv_core.llama_cpp.lfm2_vocoder import vocoder_checkpoint
from hubconv_core.llama_cpp.settings import Settings
from hubconv_core.phrases import Phrase
from hubconv_core.source.lfm2_audio import DETOKENIZER_FOLDER, ROLES
from hubconv_core.source.model import Model, Part
from hubconv_core.tensor import Checkpoint, Tensor


def as_release(main: Part, model: Model) -> tuple[list[Part], list[str]]:
    """A part for each file, or for the one that was chosen, and notes for the user."""
    parts, notes = [], list[str]()
    for role in [main.role] if main.role else ROLES:
        if role == "backbone":
            architecture = Lfm2(Settings(main.config).section("lfm"))
            checkpoint, notes = decoder_checkpoint(
                _decoder(main.checkpoint.tensors), architecture, model.side_files
            )
        elif role == "mmproj":
            checkpoint = encoder_checkpoint(main)
        elif role == "vocoder":
            checkpoint = vocoder_checkpoint(main, _detokenizer(model))
        else:
            checkpoint = _audio_tokenizer(_detokenizer(model))
        parts.append(replace(main, role=role, checkpoint=checkpoint))
    return parts, notes


def _decoder(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        f"model{name.removeprefix('lfm')}": tensor
        for name, tensor in tensors.items()
        if name.startswith("lfm.")
    }


def _detokenizer(model: Model) -> Part:
    for part in model.parts:
        if part.folder == DETOKENIZER_FOLDER:
            return part
    raise HubconvError(
        f"{model.name} has no {DETOKENIZER_FOLDER}/ with weights, which speech output needs.",
        Phrase(
            "Releases that decode with Mimi lack it: use an LFM2.5-Audio release, or convert "
            "--component=backbone and --component=mmproj."
        ),
    )


def _audio_tokenizer(part: Part) -> Checkpoint:
    """A second, small LFM2 that turns audio codes into spectra."""
    settings, source = Settings(part.config), part.checkpoint.tensors
    head = {
        f"dense_2_out{name.removeprefix('lin')}": tensor
        for name, tensor in source.items()
        if name.startswith("lin.")
    }
    checkpoint, _ = decoder_checkpoint(_decoder(source) | head, Lfm2(settings), None)
    keys = {
        "lfm2.attention.sliding_window": settings.count("sliding_window"),
        "lfm2.embedding_length_out": settings.count("output_size"),
    }
    return replace(checkpoint, fields={**checkpoint.fields, **gguf.fields_of(keys)})
