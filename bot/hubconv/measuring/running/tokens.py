"""Turns a text into chunks of tokens, as llama-imatrix cuts them."""

import re
import tempfile
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
import transformers

from hubconv.blueprints.exact import harmless
from hubconv.measuring.subject import CannotRun, tokenizer_files_of
from hubconv.measuring.texts import Piece, Text
from hubconv_core.errors import HubconvError
from hubconv_core.formats import json_file
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Model
from hubconv_core.units import counted

CHUNK_TOKENS = 512
_LEAST_TOKENS = 32
# A tokenizer that works by the byte would make four times as many of hubconv's own text.
_MOST_CHUNKS_OF_OWN_TEXT = 48
# Some templates print the date, which must not change a measurement.
_TODAY = datetime(2025, 3, 14)


def chunks_of(text: Text, model: Model, context: int, *, overlapping: bool = False) -> list[torch.Tensor]:
    """With `overlapping`, each chunk starts in the middle of the one before."""
    tokenizer = _tokenizer_of(model)
    tokens = tokenizer.encode(rendered(text, tokenizer), add_special_tokens=False)
    start = tokenizer.encode("a")[:1]
    opening = start if start != tokenizer.encode("a", add_special_tokens=False)[:1] else []
    tokens = torch.tensor(opening + tokens)
    length = min(CHUNK_TOKENS, context, len(tokens))
    if len(tokens) < _LEAST_TOKENS:
        raise HubconvError(
            f"{text.name} has only {counted(len(tokens), 'token')}.",
            Phrase("Give --text at least {}, and better some thousands.", _LEAST_TOKENS),
        )
    chunks = tokens.unfold(0, length, max(length // 2, 1) if overlapping else length).clone()
    if opening:
        chunks[:, 0] = opening[0]
    if text.given is None and len(chunks) > _MOST_CHUNKS_OF_OWN_TEXT:
        chunks = chunks[torch.linspace(0, len(chunks) - 1, _MOST_CHUNKS_OF_OWN_TEXT).round().long()]
    return list(chunks)


def rendered(text: Text, tokenizer: Any) -> str:
    return "\n\n".join(_rendered_piece(piece, tokenizer) for piece in text.pieces)


def _tokenizer_of(model: Model) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, blob in tokenizer_files_of(model).items():
            content = blob.read(0, blob.size)
            if name == "tokenizer_config.json":
                content = json_file.dump(_without_paths(harmless(json_file.read_object(blob))))
            Path(folder, name).write_bytes(content)
        Path(folder, "config.json").write_bytes(json_file.dump(harmless(model.primary_parts[0].config)))
        # A model's own class may rebuild parts of tokenizer.json. llama.cpp takes it as it is.
        has_whole_file = Path(folder, "tokenizer.json").exists()
        kind = transformers.PreTrainedTokenizerFast if has_whole_file else transformers.AutoTokenizer
        try:
            return kind.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:
            # A stranger's files can make it fail in any way.
            raise CannotRun.because(
                f"transformers cannot load the tokenizer of {model.name}", error
            ) from error


def _without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps a stranger's config from naming a file of this machine."""
    return {key: value for key, value in settings.items() if not re.search(r"_(files?|path)$", key)}


def _rendered_piece(piece: Piece, tokenizer: Any) -> str:
    """Gives a chat in the model's own template, or as plain text if it has none that takes the chat."""
    if not piece.messages:
        return piece.text
    try:
        chat = tokenizer.apply_chat_template(
            piece.messages, tools=piece.tools, tokenize=False, strftime_now=_TODAY.strftime
        )
    except Exception:
        # Templates refuse a system turn or a tool in any way that they like.
        return piece.text
    # One that expects lists of parts prints the turns without their words.
    return str(chat) if len(piece.text) / 4 < len(chat) < len(piece.text) * 20 else piece.text
