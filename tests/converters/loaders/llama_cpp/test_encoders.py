"""Models that embed, rerank or translate, judged by llama.cpp against the library that they were made for."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

import hubconv
from hubconv_core.loaders.llama_cpp.architectures.qwen import Qwen3
from tests.support.encoders import save_encoder, save_modules
from tests.support.files import load_all, refused, relative_error, save, write
from tests.support.language_models import TEXT
from tests.support.llama_cpp import decoder_logits, embeddings_of, fields_of, rerank_scores

QUERY = "What did the clocks do?"
DOCUMENTS = [TEXT, "A llama eats grass.", "Nothing else was to be heard that night."]


def converted(source="source"):
    (output,) = hubconv.convert(source, "gguf:f32", output="out.gguf", overwrite=True).outputs
    return " ".join(output.notes)


def restored():
    hubconv.convert("out.gguf", "fp32", loader="transformers", output="back")
    return "back"


def linear(columns, rows, **settings):
    return Dense(columns, rows, **{"bias": False, "activation_function": torch.nn.Identity(), **settings})


def assert_embeds_alike(tolerance=2e-3):
    expected = SentenceTransformer("source").encode(TEXT, convert_to_tensor=True, normalize_embeddings=True)
    assert relative_error(embeddings_of("out.gguf", [TEXT])[0], expected) < tolerance
    assert (
        relative_error(SentenceTransformer(restored()).encode(TEXT, convert_to_tensor=True), expected) < 1e-4
    )


@pytest.mark.parametrize(
    ("model_type", "pooling"),
    [
        ("bert", "mean"),
        ("distilbert", "cls"),
        ("nomic_bert", "mean"),
        ("roberta", "cls"),
        ("camembert", "mean"),
        ("xlm-roberta", "mean"),
        ("modernbert", "cls"),
        ("gemma3_text", "mean"),
        ("qwen3", "lasttoken"),
    ],
)
def test_llama_cpp_embeds_as_sentence_transformers_does(model_type, pooling, hub):
    save_encoder("source", model_type)
    save_modules("source", Pooling(64, pooling), Normalize())
    hub.add("lab/model", Path("source"))
    converted("lab/model")
    assert_embeds_alike()
    assert hubconv.verify("out.gguf").problems == []


@pytest.mark.parametrize(
    ("model_type", "sizes", "has_bias"),
    [("gemma3_text", (64, 96, 64), False), ("gemma3_text", (64, 32), False), ("lfm2", (64, 32), True)],
)
def test_dense_layers_follow_the_pooling(model_type, sizes, has_bias):
    save_encoder("source", model_type)
    layers = [linear(*sizes[start : start + 2], bias=has_bias) for start in range(len(sizes) - 1)]
    save_modules("source", Pooling(64, "mean"), *layers, Normalize())
    converted()
    assert_embeds_alike()
    assert hubconv.verify("out.gguf", "source").problems == []


@pytest.mark.parametrize(
    ("model_type", "modules", "message"),
    [
        ("bert", lambda: [linear(64, 64)], "runs Dense after the model, more often than llama.cpp's bert"),
        ("gemma3_text", lambda: [Dense(64, 64, bias=False)], "is more than a linear map"),
        ("gemma3_text", lambda: [linear(64, 64, bias=True)], "holds linear.bias"),
        ("gemma3_text", lambda: [linear(64, 96), linear(96, 32)], "does not end at the model's width"),
        ("gemma3_text", lambda: [Normalize(), linear(64, 64)], "runs Pooling, Normalize, Dense"),
    ],
)
def test_layers_that_llama_cpp_would_not_run_are_refused(model_type, modules, message):
    save_encoder("source", model_type)
    save_modules("source", Pooling(64, "mean"), *modules())
    refused(message, to="gguf")


def test_an_embedding_gemma_with_a_window_in_every_layer_is_refused():
    save_encoder("source", "gemma3_text", layer_types=["sliding_attention"] * 6)
    save_modules("source", Pooling(64, "mean"))
    refused("a window in every layer", to="gguf")


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "modernbert", "nomic_bert"])
def test_a_masked_language_model_embeds_by_the_mean(model_type):
    save_encoder("source", model_type, hf.AutoModelForMaskedLM)
    assert "states no pooling" in converted()
    assert_embeds_alike()


def test_the_first_releases_of_bert():
    save_encoder("source", "bert", hf.AutoModelForPreTraining)
    older = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_all("source").items()
    }
    save("source/model.safetensors", older | {"bert.embeddings.position_ids": torch.arange(512)[None]})
    converted()
    assert_embeds_alike()


def test_prompts_that_llama_cpp_will_not_add_are_noted():
    save_encoder("source", "bert")
    save_modules("source", Pooling(64, "mean"))
    write("source/config_sentence_transformers.json", {"prompts": {"query": "query: ", "document": ""}})
    notes = converted()
    assert "before each query: 'query: '" in notes
    assert "each document" not in notes


def test_a_decoder_that_is_named_an_embedder_but_states_no_pooling_is_noted():
    save_encoder("My-Embedding", "qwen3", tie_word_embeddings=True)
    assert "states no pooling" in converted("My-Embedding")


@torch.no_grad()
def scores_in_transformers(folder):
    """Gives every token the first type, as llama.cpp does."""
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    pairs = [tokenizer(QUERY, document, return_tensors="pt").input_ids for document in DOCUMENTS]
    return torch.cat([model(input_ids=tokens).logits[0] for tokens in pairs])


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "modernbert"])
def test_llama_cpp_scores_as_a_cross_encoder_does(model_type):
    save_encoder(
        "source", model_type, hf.AutoModelForSequenceClassification, num_labels=1, classifier_pooling="mean"
    )
    assert ("token type" in converted()) == (model_type == "bert")
    expected = scores_in_transformers("source")
    assert relative_error(rerank_scores("out.gguf", QUERY, DOCUMENTS), expected) < 5e-3
    assert relative_error(scores_in_transformers(restored()), expected) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "model_class", "message"),
    [
        ("modernbert", hf.AutoModelForSequenceClassification, "classifier_pooling = cls"),
        ("distilbert", hf.AutoModelForSequenceClassification, "pre_classifier"),
        ("bert", hf.AutoModelForTokenClassification, "no place for classifier.weight"),
        ("bert", hf.AutoModelForQuestionAnswering, "qa_outputs"),
    ],
)
def test_a_head_that_llama_cpp_would_not_compute_is_refused(model_type, model_class, message):
    save_encoder("source", model_type, model_class)
    refused(message, to="gguf")


@pytest.mark.parametrize("form", ["by its name", "by its modules", "as a classifier"])
@torch.no_grad()
def test_qwen3_reranks_by_its_answer(form):
    folder = "Tiny-Reranker" if form == "by its name" else "source"
    model_class = (
        hf.AutoModelForSequenceClassification if form == "as a classifier" else hf.AutoModelForCausalLM
    )
    model = save_encoder(folder, "qwen3", model_class, num_labels=1, pad_token_id=None)
    described = json.loads(Path(folder, "tokenizer.json").read_text(encoding="utf-8"))
    yes, no = (described["model"]["vocab"].setdefault(word, 606 + n) for n, word in enumerate(("yes", "no")))
    write(f"{folder}/tokenizer.json", described | {"post_processor": None})
    if form == "by its modules":
        save_modules(folder, LogitScore(yes, no))
    converted(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    expected = []
    for document in DOCUMENTS:
        tokens = tokenizer(Qwen3.rerank_template.format(query=QUERY, document=document), return_tensors="pt")
        logits = model(input_ids=tokens.input_ids).logits[0]
        expected.append(logits[0] if form == "as a classifier" else logits[-1, yes] - logits[-1, no])
    assert relative_error(rerank_scores("out.gguf", QUERY, DOCUMENTS), torch.stack(expected).sigmoid()) < 2e-3


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("t5", {}),
        ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
        ("mt5", {}),
        ("umt5", {}),
    ],
)
@torch.no_grad()
def test_llama_cpp_translates_as_t5_does(model_type, settings):
    model = save_encoder("source", model_type, hf.AutoModelForSeq2SeqLM, **settings)
    converted()
    tokens = hf.AutoTokenizer.from_pretrained("source")(TEXT).input_ids
    inputs = {"input_ids": torch.tensor([tokens]), "decoder_input_ids": torch.tensor([[0, *tokens[:9]]])}
    expected = model(**inputs).logits[0, -1]
    assert relative_error(decoder_logits("out.gguf", tokens, [0, *tokens[:9]]), expected) < 5e-3
    back = hf.AutoModelForSeq2SeqLM.from_pretrained(restored())
    assert relative_error(back(**inputs).logits[0, -1], expected) < 1e-4


def test_the_encoder_of_t5_embeds():
    save_encoder("source", "t5", hf.T5EncoderModel)
    save_modules("source", Pooling(64, "mean"))
    converted()
    assert fields_of("out.gguf")["general.architecture"] == "t5encoder"
    assert_embeds_alike()
