"""llama.cpp must cut text into the tokens that the model was trained on."""

import base64
import json
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers, processors

import hubconv
from hubconv_core.formats.byte_spelling import bytes_of
from hubconv_core.loaders.llama_cpp.tokenizer.pre_tokenizers import BYTE_LEVEL, CASE_SENSITIVE
from tests.support.encoders import unigram_model, unigram_tokenizer, word_piece_tokenizer
from tests.support.files import refused, write
from tests.support.llama_cpp import (
    MIXED_TEXT,
    PROSE,
    VOCABULARY,
    byte_level_tokenizer,
    fields_of,
    save_model,
    served,
    tokenize,
)

TEXT = MIXED_TEXT + PROSE.read_text(encoding="utf-8")[:600]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"), "llama")
    return folder


@pytest.fixture(autouse=True)
def _source(model, _own_working_folder):
    shutil.copytree(model, "source")


def converted():
    (output,) = hubconv.convert("source", "gguf:f16", output="out.gguf", overwrite=True).outputs
    return output


def assert_same_tokens(tokenizer, text=TEXT):
    tokenizer.save("source/tokenizer.json")
    converted()
    assert tokenize("out.gguf", text) == tokenizer.encode(text).ids
    assert restored().encode(text).ids == tokenizer.encode(text).ids


def restored():
    hubconv.convert("out.gguf", "fp16", loader="transformers", output="back", overwrite=True)
    return tokenizers.Tokenizer.from_file("back/tokenizer.json")


def tokens_with_both_ends(text):
    with served("out.gguf") as post:
        return post("tokenize", content=text, add_special=True)["tokens"]


def remove_tokenizer_json(**settings):
    Path("source/tokenizer.json").unlink()
    write("source/tokenizer_config.json", settings)


def train_sentencepiece(**settings):
    usual = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    usual |= {"remove_extra_whitespaces": False, "split_digits": True, "minloglevel": 2}
    Path("source/tokenizer.json").unlink()
    with open("source/tokenizer.model", "wb") as file:
        lines = iter(PROSE.read_text(encoding="utf-8").splitlines())
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, vocab_size=600, **usual | settings
        )
    return sentencepiece.SentencePieceProcessor("source/tokenizer.model")


@pytest.mark.parametrize("name", BYTE_LEVEL)
def test_each_byte_level_split(name):
    patterns = BYTE_LEVEL[name].patterns
    ignore_merges = BYTE_LEVEL[name].skips_merges
    text = (
        TEXT.replace("ÅNGSTRÖM", "ANGSTROM").replace("camelCase", "camel") if name in CASE_SENSITIVE else TEXT
    )
    assert_same_tokens(byte_level_tokenizer(patterns, ignore_merges=ignore_merges), text)
    assert fields_of("out.gguf")["tokenizer.ggml.pre"] == name
    assert any("capitals" in note for note in converted().notes) == (name in CASE_SENSITIVE)


@pytest.mark.parametrize(
    ("maker", "name"),
    [("Qwen2Tokenizer", "qwen2"), ("Qwen3_5Tokenizer", "qwen35"), ("GPT2Tokenizer", "gpt-2")],
)
def test_transformers_own_splits_are_recognised(maker, name):
    tokenizer = byte_level_tokenizer()
    real = getattr(transformers, maker)().backend_tokenizer
    tokenizer.pre_tokenizer = real.pre_tokenizer
    tokenizer.normalizer = real.normalizer
    assert_same_tokens(tokenizer)
    assert fields_of("out.gguf")["tokenizer.ggml.pre"] == name


@pytest.mark.parametrize("adds_space", [True, False])
def test_a_sentencepiece_model(adds_space):
    original = train_sentencepiece(add_dummy_prefix=adds_space)
    converted()
    assert tokenize("out.gguf", TEXT) == original.encode(TEXT, add_bos=True) == restored().encode(TEXT).ids


@pytest.mark.parametrize("style", ["llama", "legacy", "gemma3", "gemma4"])
def test_sentencepiece_as_tokenizer_json(style):
    train_sentencepiece()
    tokenizer = transformers.LlamaTokenizer.from_pretrained("source", add_bos_token=True).backend_tokenizer
    if style == "legacy":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.pre_tokenizer = None
    elif style != "llama":
        real = transformers.GemmaTokenizer().backend_tokenizer
        tokenizer.normalizer = real.normalizer
        tokenizer.pre_tokenizer = real.pre_tokenizer
        save_model(
            "source",
            f"{style}_text",
            **{"vocab_size_per_layer_input": VOCABULARY} if style == "gemma4" else {},
        )
    assert_same_tokens(tokenizer)
    assert fields_of("out.gguf")["tokenizer.ggml.model"] == ("gemma4" if style == "gemma4" else "llama")


def test_a_fine_tunes_tokens_template_and_stops():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["<done>"])
    tokenizer.add_tokens(["<think>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    done = tokenizer.token_to_id("<done>")
    write("source/generation_config.json", {"eos_token_id": [2, done]})
    write("source/chat_template.jinja", "\ufeff{{ messages }}\r\n<done>")
    write("source/additional_chat_templates/tool_use.jinja", "{{ tools }}")
    assert_same_tokens(tokenizer, "Well<think> yes<done>\n")
    fields = {key.removeprefix("tokenizer."): value for key, value in fields_of("out.gguf").items()}
    assert (fields["ggml.eos_token_id"], fields["ggml.eot_token_id"]) == (2, done)
    assert (fields["chat_template"], fields["chat_template.tool_use"]) == (
        "{{ messages }}\n<done>",
        "{{ tools }}",
    )
    assert (len(fields["ggml.tokens"]), fields["ggml.token_type"][-1]) == (VOCABULARY, 5)


def test_tokens_beyond_the_embedding():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([f"<extra{number}>" for number in range(tokenizer.get_vocab_size(), VOCABULARY + 1)])
    tokenizer.save("source/tokenizer.json")
    assert f"<extra{VOCABULARY}>" in converted().notes[0]
    write("source/chat_template.jinja", f"<extra{VOCABULARY}>")
    refused("resize_token_embeddings", to="gguf")


@pytest.mark.parametrize(
    ("stage", "value"),
    [
        ("normalizer", normalizers.Lowercase()),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        (
            "pre_tokenizer",
            pre_tokenizers.Sequence(
                [
                    pre_tokenizers.Split(tokenizers.Regex(r"\d\d"), "isolated"),
                    pre_tokenizers.ByteLevel(add_prefix_space=False),
                ]
            ),
        ),
        ("pre_tokenizer", pre_tokenizers.Whitespace()),
        ("model", tokenizers.models.WordPiece({"a": 0})),
    ],
)
def test_a_tokenizer_with_no_equal_is_refused(stage, value):
    setattr(tokenizer := byte_level_tokenizer(), stage, value)
    tokenizer.save("source/tokenizer.json")
    refused("no equal", to="gguf")


def test_damaged_and_missing_tokenizers():
    intact = json.loads(Path("source/tokenizer.json").read_text(encoding="utf-8"))
    for change in ({"model": []}, {"added_tokens": [7]}, {"pre_tokenizer": "x"}):
        write("source/tokenizer.json", intact | change)
        refused("malformed", to="gguf")
    train_sentencepiece(model_type="unigram", hard_vocab_limit=False)
    refused("falls back to bytes", to="gguf")
    write("source/tokenizer.model", "text")
    refused("malformed", to="gguf")
    Path("source/tokenizer.model").unlink()
    refused("no tokenizer.json", to="gguf")


@pytest.mark.parametrize("legacy", [False, True])
def test_a_space_that_llama_cpp_adds_after_special_tokens_is_noted(legacy):
    train_sentencepiece()
    write("source/tokenizer_config.json", {"legacy": legacy})
    assert any("follows a special token" in note for note in converted().notes) != legacy


def test_word_pieces():
    tokenizer = word_piece_tokenizer()
    text = TEXT.replace("안녕", "").replace("ภาษา", "")
    assert_same_tokens(tokenizer, text)
    assert "Korean" in converted().notes[0]
    assert tokenize("out.gguf", "안녕") != tokenizer.encode("안녕").ids
    words = sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id)
    remove_tokenizer_json(tokenizer_class="BertTokenizer")
    write("source/vocab.txt", "\r\n".join(words))
    converted()
    assert tokenize("out.gguf", text) == tokenizer.encode(text).ids


def test_word_pieces_with_capitals_are_noted():
    tokenizer = word_piece_tokenizer(lowercase=False)
    assert_same_tokens(tokenizer, "it was 1234, and the clocks struck.")
    assert "keeps capitals" in converted().notes[0]
    assert restored().encode(TEXT).ids == tokenizer.encode(TEXT).ids


@pytest.mark.parametrize("like_roberta", [False, True])
def test_a_unigram_model(like_roberta):
    tokenizer = unigram_tokenizer(like_roberta=like_roberta)
    tokenizer.save("source/tokenizer.json")
    text = f"\ufb01ne \uff21  {TEXT}"
    assert converted().notes == []
    assert tokens_with_both_ends(text) == tokenizer.encode(text).ids
    assert restored().encode(text, "and more").ids == tokenizer.encode(text, "and more").ids


def test_t5s_own_sentencepiece_file():
    remove_tokenizer_json()
    write("source/spiece.model", unigram_model())
    converted()
    original = sentencepiece.SentencePieceProcessor(model_proto=unigram_model())
    assert tokens_with_both_ends(TEXT) == original.encode(TEXT, add_eos=True)


@pytest.mark.parametrize("maker", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_vocabulary_with_merges(maker):
    byte_level_tokenizer().model.save("source")
    remove_tokenizer_json(
        tokenizer_class=maker, eos_token="</s>", unk_token=None, bos_token=None, pad_token=None
    )
    converted()
    assert tokenize("out.gguf", TEXT) == getattr(transformers, maker).from_pretrained("source").encode(TEXT)
    write("source/tokenizer_config.json", {"tokenizer_class": "OwnTokenizer"})
    refused("only in the code of OwnTokenizer", to="gguf")


@pytest.mark.parametrize("split", ["tekken", "kimi-k2"])
def test_ranks_without_merges(split):
    text = TEXT.replace("ÅNGSTRÖM", "ANGSTROM").replace("camelCase", "camel")
    tokenizer = byte_level_tokenizer(BYTE_LEVEL[split].patterns)
    ranked = [tokenizer.id_to_token(number) for number in range(3, tokenizer.get_vocab_size())]
    encoded = [base64.b64encode(bytes_of(token)).decode() for token in ranked]
    if split == "tekken":
        remove_tokenizer_json()
        sizes = {"default_vocab_size": tokenizer.get_vocab_size(), "default_num_special_tokens": 3}
        described = {
            "config": {"pattern": BYTE_LEVEL[split].patterns[0], **sizes},
            "vocab": [{"token_bytes": each} for each in encoded],
            "special_tokens": [{"rank": 1, "token_str": "<s>"}, {"rank": 2, "token_str": "</s>"}],
        }
        write("source/tekken.json", described)
        expected = [1, *by_ranks(text, tokenizer)]
    else:
        remove_tokenizer_json(tokenizer_class="TikTokenTokenizer")
        write("source/tiktoken.model", "".join(f"{each} {rank}\n" for rank, each in enumerate(encoded)))
        expected = [number - 3 for number in by_ranks(text, tokenizer)]
    converted()
    assert tokenize("out.gguf", text) == expected


def by_ranks(text, tokenizer):
    """Merges as tiktoken does: always the two neighbours that make the token of the lowest rank."""
    ranks = tokenizer.get_vocab()
    for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text):
        pieces = list(word)
        while found := [(ranks[a + b], at) for at, (a, b) in enumerate(pairwise(pieces)) if a + b in ranks]:
            _, at = min(found)
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        yield from map(ranks.get, pieces)


def test_a_token_after_the_text_that_is_not_the_end_of_a_turn():
    tokenizer = byte_level_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("$A <pad>", special_tokens=[("<pad>", 0)])
    tokenizer.save("source/tokenizer.json")
    converted()
    assert tokens_with_both_ends(TEXT) == tokenizer.encode(TEXT).ids
    assert fields_of("out.gguf")["tokenizer.ggml.eot_token_id"] == 2


def two_tokens_first(tokenizer):
    special = [("<pad>", 0), ("<s>", 1)]
    tokenizer.post_processor = processors.TemplateProcessing("<pad> <s> $A", special_tokens=special)


@pytest.mark.parametrize(
    ("change", "text", "note"),
    [
        (two_tokens_first, "It", "starts each text with <pad><s>"),
        (lambda each: setattr(each, "normalizer", normalizers.NFC()), "Cre\u0300me", "form NFC"),
        (lambda each: each.add_tokens([tokenizers.AddedToken("<x>", rstrip=True)]), "<x>  a", "beside <x>"),
    ],
)
def test_each_difference_from_the_original_is_noted(change, text, note):
    change(tokenizer := byte_level_tokenizer())
    tokenizer.save("source/tokenizer.json")
    assert note in converted().notes[0]
    assert tokenize("out.gguf", text) != tokenizer.encode(text).ids


def test_a_split_that_llama_cpp_has_only_with_merges_is_noted():
    byte_level_tokenizer(BYTE_LEVEL["gpt-4o"].patterns, ignore_merges=True).save("source/tokenizer.json")
    assert any("builds it by merges" in note for note in converted().notes)
    assert fields_of("out.gguf")["tokenizer.ggml.pre"] == "gpt-4o"
