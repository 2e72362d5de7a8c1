"""Tiny text encoders and their tokenizers, saved as pipelines and as ComfyUI's single files have them."""

import io
from functools import cache

import sentencepiece
import torch

from tests.support import transformers_models
from tests.support.llama_cpp import MIXED_TEXT, PROSE


def random_model(model_type, **settings):
    """Its norms are random too, so that two swapped ones show."""
    model = transformers_models.build(model_type, **settings).requires_grad_(requires_grad=False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn(parameter.shape) * 0.2)
    return model


def save_as_component(model):
    model.save_pretrained("source/text_encoder")
    return model


def single_file(model_type, **settings):
    tensors = random_model(model_type, **settings).state_dict()
    return {
        name: each.clone() for name, each in tensors.items() if not name.startswith(("decoder", "lm_head"))
    }


def as_bytes(content):
    return torch.tensor(list(content), dtype=torch.uint8)


@cache
def sentencepiece_model(**settings):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*PROSE.read_text(encoding="utf-8").splitlines(), MIXED_TEXT[:20]]),
        model_writer=written,
        **{"vocab_size": 400, "byte_fallback": True, "pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3},
        **settings,
        num_threads=1,
        minloglevel=2,
    )
    return written.getvalue()
