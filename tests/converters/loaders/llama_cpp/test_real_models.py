"""Real embedding and reranking models, judged by llama.cpp against sentence-transformers."""

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import hubconv
from tests.support.files import cli
from tests.support.llama_cpp import PROSE, embeddings_of, rerank_scores

pytestmark = pytest.mark.network
QUERY = "How many people live in Berlin?"
PASSAGES = [
    "Berlin is well known for its museums.",
    "The urban area of Berlin had about 4.1 million inhabitants in 2014.",
    "Pandas eat bamboo for most of the day.",
    "Berlin has a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "About 8.3 million people live in New York City.",
]


def fetched(repo, environment):
    result = cli("convert", repo, "--to", "safetensors", "-o", "source", env=environment)
    assert result.returncode == 0, result.stderr
    return "source"


def test_minilm_embeds_as_the_original_does(real_environment):
    source = fetched("sentence-transformers/all-MiniLM-L6-v2", real_environment)
    texts = [*PASSAGES, "Crème brûlée, naïve ÅNGSTRÖM: it's 3.14!", PROSE.read_text(encoding="utf-8")[:400]]
    expected = SentenceTransformer(source).encode(texts, convert_to_tensor=True)
    for output in hubconv.convert(source, ["gguf:f16", "gguf:q8_0"], output="out").outputs:
        found = embeddings_of(output.path / output.files[0].path, texts)
        assert torch.cosine_similarity(found, expected).min() > 0.999


def test_ms_marco_ranks_as_the_original_does_but_for_token_types(real_environment):
    source = fetched("cross-encoder/ms-marco-MiniLM-L6-v2", real_environment)
    hubconv.convert(source, "gguf:f16", output="out.gguf")
    found = rerank_scores("out.gguf", QUERY, PASSAGES)
    original = CrossEncoder(source)
    expected = original.predict([(QUERY, each) for each in PASSAGES], convert_to_tensor=True)
    # The two passages that answer the query come first, and llama.cpp swaps them.
    assert found.argsort()[:3].tolist() == expected.argsort()[:3].tolist()
    pairs = original.tokenizer([QUERY] * len(PASSAGES), PASSAGES, padding=True, return_tensors="pt")
    without_types = original.model(input_ids=pairs.input_ids, attention_mask=pairs.attention_mask).logits
    assert torch.allclose(found, without_types[:, 0], atol=0.02)
