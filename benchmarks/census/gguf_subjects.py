"""A tiny model of each type that hubconv writes as GGUF, and how llama.cpp's output for it is judged."""

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from tests.support import encoders, llama_cpp
from tests.support.files import relative_error
from tests.support.language_models import CASES, NEWER_CASES, TEXT

_MAX_PARAMETERS = 30_000_000


@dataclass(frozen=True)
class Subject:
    # Saves the model and its tokenizer in a folder, and gives the model.
    save: Callable[[Path], Any]
    in_transformers: Callable[[Any, list[int]], torch.Tensor]
    in_llama_cpp: Callable[[Path, list[int]], torch.Tensor]

    def error(self, gguf: Path, expected: torch.Tensor, tokens: list[int]) -> float:
        return float(relative_error(self.in_llama_cpp(gguf, tokens), expected))


def subjects() -> Iterator[tuple[str, Subject]]:
    for name, (model_type, settings) in (CASES | NEWER_CASES).items():
        yield name, Subject(partial(_save_decoder, model_type, settings), _last_logits, _last_logits_of_gguf)
    for model_type in encoders.KINDS:
        if model_type.endswith("t5"):
            save = partial(encoders.save_encoder, model_type=model_type, model_class=hf.AutoModelForSeq2SeqLM)
            yield model_type, Subject(save, _translation, _translation_of_gguf)
        elif model_type not in ("qwen3", "lfm2"):
            save = partial(encoders.save_encoder, model_type=model_type)
            yield f"{model_type}, embedding", Subject(save, _mean, _mean_of_gguf)


def tokens_of(folder: Path) -> list[int]:
    return list(hf.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).encode(TEXT))


def saved_with_config(model_class: Any, config: dict[str, Any], like: Path, folder: Path) -> Any:
    """Builds the model that transformers makes of this config.json, and saves it with just that file."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(like, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        if model_class(hf.AutoConfig.from_pretrained(folder)).num_parameters() > _MAX_PARAMETERS:
            raise ValueError("It is not tiny.")
    torch.manual_seed(0)
    model = llama_cpp.with_random_vectors(model_class(hf.AutoConfig.from_pretrained(folder)).eval())
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return model


def _save_decoder(model_type: str, settings: dict[str, Any], folder: Path) -> Any:
    return llama_cpp.save_model(folder, model_type, **settings)


@torch.no_grad()
def _last_logits(model: Any, tokens: list[int]) -> Any:
    return model(input_ids=torch.tensor([tokens])).logits[0, -1]


def _last_logits_of_gguf(path: Path, _tokens: list[int]) -> Any:
    return llama_cpp.last_logits(path, TEXT)[0]


@torch.no_grad()
def _mean(model: Any, tokens: list[int]) -> Any:
    mean = model(input_ids=torch.tensor([tokens])).last_hidden_state[0].mean(0)
    return mean / mean.norm()


def _mean_of_gguf(path: Path, _tokens: list[int]) -> Any:
    # llama-debug adds the tokens at both ends, since these tokenizers start a text with one.
    return llama_cpp.last_logits(path, TEXT, "--embedding", "--embd-normalize", 2)[0]


@torch.no_grad()
def _translation(model: Any, tokens: list[int]) -> Any:
    return model(input_ids=torch.tensor([tokens]), decoder_input_ids=torch.tensor([tokens[:9]])).logits[0, -1]


def _translation_of_gguf(path: Path, tokens: list[int]) -> Any:
    return llama_cpp.decoder_logits(path, tokens, tokens[:9])
