"""llama.cpp's programs, gguf-py's reader, and tiny language models to give them."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import gguf
import httpx2
import numpy as np
import tokenizers
import torch
from tokenizers import pre_tokenizers

from tests.support import transformers_models
from tests.support.files import write
from tests.support.programs import free_port, program, wait_until
from tests.support.whole_log import whole_log_settings

PROSE = Path(__file__).with_name("prose.txt")
MIXED_TEXT = (
    "Crème brûlée, naïve ÅNGSTRÖM: it's 3.14159 or 1234567 and I'LL say 你好,世界 こんにちは 안녕 ภาษา "
    "🦙👩‍🚀!\n\n"
    "def camelCase(x):\n    return x**2  # a/b\r\n\ttabs   and   spaces "
)
VOCABULARY = 608
_EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 512, "-t", 1, "--no-warmup")


def run(name, *arguments, env=os.environ, timeout=300, **options):
    command = [program(name), *map(str, arguments)]
    env = {**env, **whole_log_settings()}
    result = subprocess.run(
        command, capture_output=True, encoding="utf-8", errors="replace", env=env, timeout=timeout, **options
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


def last_logits(path, text, *flags):
    """Gives them, and the tokens that llama.cpp made of the text."""
    with tempfile.TemporaryDirectory() as folder:
        run(
            "llama-debug",
            "-m",
            path,
            "-p",
            text,
            *_EXACT,
            *flags,
            "--save-logits",
            "--logits-output-dir",
            folder,
        )
        logits, tokens = sorted(Path(folder).glob("*.bin"), key=lambda file: len(file.name))
        return torch.from_numpy(np.fromfile(logits, np.float32)), np.fromfile(tokens, np.int32).tolist()


@contextmanager
def served(path, *flags):
    """Yields a function that posts to llama-server, which unlike llama-debug adds an end token."""
    port = free_port()
    command = [program("llama-server"), "-m", path, "--port", port, *_EXACT, "-np", 1, *flags]
    with (
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client,
        subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as server,
    ):

        def is_ready():
            assert server.poll() is None, "the server ended"
            with suppress(httpx2.TransportError):
                return client.get("health").is_success

        try:
            wait_until(is_ready)
            yield lambda route, **body: client.post(route, json=body).raise_for_status().json()
        finally:
            server.kill()


def embeddings_of(path, texts):
    with served(path, "--embeddings") as post:
        return torch.tensor([each["embedding"] for each in post("v1/embeddings", input=texts)["data"]])


def rerank_scores(path, query, documents):
    with served(path, "--reranking") as post:
        results = post("rerank", query=query, documents=documents)["results"]
    return torch.tensor([each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])])


def decoder_logits(path, tokens, decoder_tokens):
    """Runs an encoder-decoder, whose logits none of llama.cpp's programs prints."""
    script = Path(__file__).with_name("run_encoder_decoder.py")
    arguments = [program("llama-debug"), path, json.dumps(tokens), json.dumps(decoder_tokens)]
    result = subprocess.run([sys.executable, script, *arguments], capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr[-1500:]
    return torch.tensor(json.loads(result.stdout))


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


@torch.no_grad()
def with_random_vectors(model):
    """Makes norms and other vectors random too, so that a misplaced one shows."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.add_(torch.randn(tensor.shape) * (0.02 if name.endswith(".bias") else 0.2))
    return model


def save_model(folder, model_type, /, *, fused_experts=False, **settings):
    settings = {"vocab_size": VOCABULARY, "initializer_range": 0.1, **settings}
    if text := transformers_models.recipe_for(model_type)[1].get("text_config"):
        settings = {"text_config": text | settings}
    model = with_random_vectors(transformers_models.build(model_type, **settings))
    model.save_pretrained(folder, save_original_format=not fused_experts)
    save_tokenizer(folder)
    return model
