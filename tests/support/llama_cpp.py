"""llama.cpp's programs, gguf-py's reader, and tiny language models to give them."""

import json
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import tokenizers
import torch
from tokenizers import pre_tokenizers

from tests.support import transformers_models
from tests.support.files import write
from tests.support.programs import program

PROSE = Path(__file__).with_name("prose.txt")
MIXED_TEXT = (
    "Crème brûlée, naïve ÅNGSTRÖM: it's 3.14159 or 1234567 and I'LL say 你好,世界 こんにちは 안녕 ภาษา "
    "🦙👩‍🚀!\n\n"
    "def camelCase(x):\n    return x**2  # a/b\r\n\ttabs   and   spaces "
)
VOCABULARY = 608


def run(name, *arguments, **options):
    command = [program(name), *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, encoding="utf-8", errors="replace", timeout=300, **options
    )
    assert result.returncode == 0, result.stderr[-1500:]
    return result


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def types_of(path):
    return {name: tensor.tensor_type.name for name, tensor in tensors_of(path).items()}


def fields_of(path):
    return {
        key: field.contents() for key, field in gguf.GGUFReader(path).fields.items() if "GGUF." not in key
    }


def tokenize(path, text):
    with tempfile.TemporaryDirectory() as folder:
        file = write(f"{folder}/text", text)
        return json.loads(
            run("llama-tokenize", "-m", path, "-f", file, "--ids", "--no-escape", "--log-disable").stdout
        )


def last_logits(path, text):
    """And the tokens that llama.cpp made of the text."""
    with tempfile.TemporaryDirectory() as folder:
        exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 256, "-t", 1, "--no-warmup")
        run("llama-debug", "-m", path, "-p", text, *exact, "--save-logits", "--logits-output-dir", folder)
        logits, tokens = sorted(Path(folder).glob("*.bin"), key=lambda file: len(file.name))
        return torch.from_numpy(np.fromfile(logits, np.float32)), np.fromfile(tokens, np.int32).tolist()


def byte_level_tokenizer(patterns=(), **settings):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(**settings))
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # Trained on uncut text, so that its merges cross any boundary that a wrong split would miss.
    tokenizer.pre_tokenizer = to_bytes
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(
        [MIXED_TEXT[start : start + 9] for start in range(len(MIXED_TEXT))], trainer
    )
    tokenizer.pre_tokenizer = (
        pre_tokenizers.Sequence([*splits, to_bytes])
        if patterns
        else pre_tokenizers.ByteLevel(add_prefix_space=False)
    )
    return tokenizer


@cache
def _usual_tokenizer():
    return byte_level_tokenizer().to_str()


def save_tokenizer(folder):
    write(f"{folder}/tokenizer.json", _usual_tokenizer())
    write(
        f"{folder}/tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"},
    )


def save_model(folder, model_type, *, fused_experts=False, **settings):
    """Its norms and other vectors are random too, so that a misplaced one shows."""
    settings = {"vocab_size": VOCABULARY, "initializer_range": 0.1, **settings}
    if text := transformers_models.MULTIMODAL.get(model_type, {}).get("text_config"):
        settings = {"text_config": text | settings}
    model = transformers_models.build(model_type, **settings)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor.add_(torch.randn(tensor.shape) * (0.02 if name.endswith(".bias") else 0.2))
    model.save_pretrained(folder, save_original_format=not fused_experts)
    save_tokenizer(folder)
    return model
