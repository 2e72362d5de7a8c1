"""Models with layers of their own after the transformer, judged by sentence-transformers."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

import hubconv
from tests.support.files import relative_error
from tests.support.transformers_models import build

SENTENCES = ["a b c", "d e f g h"]


def embedder(*further):
    build("bert").bert.save_pretrained("base")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    hf.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained("base")
    transformer = Transformer(str(Path("base").absolute()))
    return SentenceTransformer(modules=[transformer, Pooling(64, "cls"), *further])


def embeddings(model):
    return model.encode(SENTENCES, convert_to_tensor=True)


@pytest.mark.parametrize(("target", "limit"), [("fp8", 0.05), ("int8", 0.02), ("nvfp4", 0.2), ("bf16", 0.02)])
@pytest.mark.parametrize("in_safetensors", [True, False])
def test_dense_layers_come_along(target, limit, in_safetensors):
    model = embedder(Dense(64, 32), Normalize())
    model.save("source", safe_serialization=in_safetensors)
    hubconv.convert("source", target, output="out")
    assert 0 < relative_error(embeddings(SentenceTransformer("out")), embeddings(model)) < limit
    assert hubconv.verify("out", "source").problems == []


@pytest.mark.parametrize("has_dense", [False, True])
@pytest.mark.parametrize("as_lora", [False, True])
def test_the_layers_that_were_saved_with_an_adapter_win(has_dense, as_lora):
    embedder(Dense(64, 16)).save("first")
    model = embedder(Dense(64, 32)) if has_dense else embedder()
    shutil.copytree("first", "base", dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.safetensors"))
    shutil.copytree("first/2_Dense", "base/2_Dense", dirs_exist_ok=True)
    before = embeddings(model)
    model.add_adapter(peft.LoraConfig(target_modules=["value"], init_lora_weights=False))
    model.save("adapter")
    assert relative_error(embeddings(model), before) > 0.001
    source, lora = ("base", ["adapter"]) if as_lora else ("adapter", [])
    hubconv.convert(source, "fp32", lora=lora, output="out")
    assert not Path("out/adapter_config.json").exists()
    assert torch.allclose(embeddings(SentenceTransformer("out")), embeddings(model), atol=1e-5)
    assert hubconv.verify("out", source, lora=lora, onto=None if as_lora else "base").problems == []
