"""Tiny models that embed, rerank or translate, with tokenizers of their own kinds."""

import io
import json
from functools import cache

import sentencepiece
import tokenizers
import torch
import transformers as hf
from tokenizers import normalizers, pre_tokenizers, processors

from hubconv_core.formats.sentencepiece import parse
from tests.support.files import write
from tests.support.llama_cpp import MIXED_TEXT, PROSE, VOCABULARY, byte_level_tokenizer, with_random_vectors

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES |= {"initializer_range": 0.1}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 16}
T5 = {"vocab_size": VOCABULARY, "d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 2, "num_heads": 4}
ROBERTA = SIZES | {"type_vocab_size": 1, "max_position_embeddings": 300}
MODERN = SIZES | {"num_hidden_layers": 4, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}
_LINES = [*PROSE.read_text(encoding="utf-8").splitlines(), MIXED_TEXT]


@cache
def _word_pieces(lowercase):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    special = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"]
    trainer = tokenizers.trainers.WordPieceTrainer(
        vocab_size=600, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator(_LINES, trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return tokenizer.to_str()


def word_piece_tokenizer(*, lowercase=True):
    return tokenizers.Tokenizer.from_str(_word_pieces(lowercase))


@cache
def unigram_model():
    """Gives a spiece.model with T5's layout, and SentencePiece's usual normalization."""
    content = io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_LINES),
        model_writer=content,
        vocab_size=500,
        hard_vocab_limit=False,
        minloglevel=2,
        **ids,
    )
    return content.getvalue()


def unigram_tokenizer(*, like_roberta=False):
    model = parse(unigram_model())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([piece[:2] for piece in model.pieces], 2))
    tokenizer.normalizer = normalizers.Precompiled(model.character_map)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    tokenizer.add_special_tokens(["<pad>", "</s>", "<unk>", "<s>"])
    ends = [(text, tokenizer.token_to_id(text)) for text in ("</s>", "<s>")]
    tokenizer.post_processor = (
        processors.RobertaProcessing(*ends)
        if like_roberta
        else processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", special_tokens=ends)
    )
    return tokenizer


@cache
def _byte_level(template, pair=None):
    tokenizer = byte_level_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(template, pair, [("<s>", 1), ("</s>", 2)])
    return tokenizer


def _like_roberta():
    return _byte_level("<s> $A </s>", "<s> $A </s> </s> $B </s>")


def _like_bert():
    return _byte_level("<s> $A </s>", "<s> $A </s> $B </s>")


# Each model type's settings, and what makes its tokenizer.
KINDS = {
    "bert": (SIZES, word_piece_tokenizer),
    "distilbert": (SIZES | {"hidden_dim": 96}, word_piece_tokenizer),
    "nomic_bert": (SIZES, word_piece_tokenizer),
    "roberta": (ROBERTA, _like_roberta),
    "camembert": (ROBERTA, lambda: unigram_tokenizer(like_roberta=True)),
    "xlm-roberta": (ROBERTA, lambda: unigram_tokenizer(like_roberta=True)),
    "modernbert": (MODERN, _like_bert),
    "gemma3_text": (
        DECODER | {"num_hidden_layers": 6, "sliding_window": 8, "use_bidirectional_attention": True},
        _like_bert,
    ),
    "qwen3": (DECODER, lambda: _byte_level("$A </s>")),
    "lfm2": (DECODER | {"layer_types": ["conv", "full_attention"]}, lambda: _byte_level("<s> $A")),
    "t5": (T5, unigram_tokenizer),
    "mt5": (T5 | {"num_decoder_layers": 1}, unigram_tokenizer),
    "umt5": (T5, unigram_tokenizer),
}


def save_encoder(folder, model_type, model_class=hf.AutoModel, **settings):
    usual, make_tokenizer = KINDS[model_type]
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, **usual | settings)
    model = with_random_vectors(getattr(model_class, "from_config", model_class)(config).eval())
    model.save_pretrained(folder)
    tokenizer = make_tokenizer()
    tokenizer.save(f"{folder}/tokenizer.json")
    write(
        f"{folder}/tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": tokenizer.id_to_token(0)},
    )
    return model


def save_modules(folder, *modules):
    """Saves what sentence-transformers runs after the model. Each is a module of that library."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, module in enumerate(modules, 1):
        kind = type(module)
        path = f"{number}_{kind.__name__}"
        write(f"{folder}/{path}/config.json", {})
        module.save(f"{folder}/{path}")
        listed.append(
            {"idx": number, "name": str(number), "path": path, "type": f"{kind.__module__}.{kind.__name__}"}
        )
    write(f"{folder}/modules.json", json.dumps(listed))
