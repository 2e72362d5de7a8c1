"""A GGUF's `tokenizer.*` keys: the vocabulary, the tokens with a role, and chat templates."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from gguf import Keys, TokenType

from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError, InvalidFile, some_of
from hubconv_core.formats.gguf import Value
from hubconv_core.loaders.llama_cpp.tokenizer.other_files import READERS, SavedTokenizer
from hubconv_core.loaders.llama_cpp.tokenizer.pre_tokenizers import no_equal
from hubconv_core.loaders.llama_cpp.tokenizer.tokenizer_json import from_tokenizer_json
from hubconv_core.loaders.llama_cpp.tokenizer.vocabulary import (
    MAX_TOKENS,
    UNMERGED_SCORE,
    TokenizerRules,
    Vocabulary,
)
from hubconv_core.phrases import Phrase
from hubconv_core.source.tokenizer_files import MAX_TOKENIZER_BYTES

TOKENIZER_FILES = ("tokenizer.json", *READERS)
MAX_TEMPLATE_BYTES = 1_000_000
_MAX_TOKENS_WITHOUT_ROWS = 1000
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
ID_KEYS = {
    "bos": Keys.Tokenizer.BOS_ID,
    "eos": Keys.Tokenizer.EOS_ID,
    "eot": Keys.Tokenizer.EOT_ID,
    "eom": Keys.Tokenizer.EOM_ID,
    "unknown": Keys.Tokenizer.UNK_ID,
    "padding": Keys.Tokenizer.PAD_ID,
    "separator": Keys.Tokenizer.SEP_ID,
}
_TEMPLATE_FILE = re.compile(r"(chat_template|additional_chat_templates/([\w-]{1,40}))\.jinja")


class GgufTokenizer:
    def __init__(
        self, files: Mapping[str, Blob], model_config: Mapping[str, Any], rules: TokenizerRules, rows: int
    ) -> None:
        """Reads the tokenizer of a model whose embedding has that many `rows`."""
        self._file_name = _main_file(files, rows)
        self._rows = rows
        self._model_config = model_config
        saved = SavedTokenizer(files, {}, str(model_config.get("model_type")), rules)
        self._config = saved.json("special_tokens_map.json") | saved.json("tokenizer_config.json")
        self._saved = replace(saved, settings=self._config)
        with self._blaming_the_files():
            self._vocabulary = self._read_vocabulary()
            self.ids = {token: number for number, token in self._vocabulary.tokens.items()}
        self.notes = self._vocabulary.notes
        is_marked = self._vocabulary.model == "llama" and self._vocabulary.keys[Keys.Tokenizer.ADD_PREFIX]
        if is_marked and not self._config.get("legacy"):
            self.notes.append(
                "llama.cpp puts a space before the text that follows a special token, and this tokenizer "
                "only at the very start. So a chat prompt gets slightly different tokens."
            )

    def keys(self, further_templates: Mapping[str, str]) -> dict[str, Value]:
        """Gives the keys, with the tokens padded to the embedding's rows."""
        vocabulary = self._vocabulary
        with self._blaming_the_files():
            templates = {**further_templates, **dict(self._templates())}
            roles = self._roles()
            self._check_tokens_have_rows(
                [*templates.values(), vocabulary.tokens.get(roles.get("eos", -1), "")]
            )
            keys: dict[str, Value] = {
                Keys.Tokenizer.MODEL: vocabulary.model,
                **vocabulary.keys,
                **self._tokens_and_types(),
                **self._added_at_the_ends(roles),
                **self._suppressed(),
                **{ID_KEYS[role]: number for role, number in roles.items() if 0 <= number < self._rows},
            }
        if vocabulary.scores is not None:
            keys[Keys.Tokenizer.SCORES] = [
                vocabulary.scores.get(n, UNMERGED_SCORE) for n in range(self._rows)
            ]
        for name, template in templates.items():
            if name == "default":
                keys[Keys.Tokenizer.CHAT_TEMPLATE] = template
            else:
                keys[Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name)] = template
        if named := [name for name in templates if name != "default"]:
            keys[Keys.Tokenizer.CHAT_TEMPLATES] = named
        return keys

    @contextmanager
    def _blaming_the_files(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise InvalidFile(
                f"{self._file_name} or the settings beside it are malformed ({repr(error)[:200]}).",
                "Download them again.",
            ) from error

    def _read_vocabulary(self) -> Vocabulary:
        saved = self._saved
        if self._file_name in READERS:
            vocabulary = READERS[self._file_name](saved, self._file_name)
            for text, number in saved.json("added_tokens.json").items():
                vocabulary.add(number, {"content": text})
        else:
            vocabulary = from_tokenizer_json(saved.json(self._file_name), saved.rules)
        for number, token in self._config.get("added_tokens_decoder", {}).items():
            if int(number) not in vocabulary.added:
                vocabulary.add(int(number), token)
        return vocabulary

    def _tokens_and_types(self) -> dict[str, Value]:
        vocabulary = self._vocabulary
        tokens = []
        types = []
        for number in range(self._rows):
            token = vocabulary.tokens.get(number)
            # llama.cpp rejects a vocabulary in which two tokens are spelled alike.
            if token and self.ids[token] == number:
                tokens.append(token)
                types.append(int(vocabulary.types.get(number, TokenType.NORMAL)))
            else:
                tokens.append(f"[PAD{number}]")
                types.append(int(TokenType.UNUSED))
        return {Keys.Tokenizer.LIST: tokens, Keys.Tokenizer.TOKEN_TYPE: types}

    def _check_tokens_have_rows(self, essential_texts: list[str]) -> None:
        vocabulary = self._vocabulary
        beyond = {number: token for number, token in vocabulary.tokens.items() if number >= self._rows}
        essential = "\0".join(essential_texts)
        # Gemma 3's template names its image token, which no text model has a row for.
        is_needed = len(beyond) > _MAX_TOKENS_WITHOUT_ROWS or any(
            token in essential and "image" not in token for token in beyond.values()
        )
        if is_needed or not beyond.keys() <= vocabulary.added:
            raise HubconvError(
                f"The tokenizer has tokens that the embedding's {self._rows:,} rows lack: "
                f"{some_of(beyond.values())}.",
                "Call `resize_token_embeddings` before saving, or restore the model's own tokenizer.",
            )
        if beyond:
            self.notes.append(
                f"Tokens without a row in the embedding were left out: {some_of(beyond.values())}."
            )

    def _roles(self) -> dict[str, int]:
        vocabulary = self._vocabulary
        roles = {}
        for key, role in ROLES.items():
            token = self._config.get(key) or ""
            text = token["content"] if isinstance(token, dict) else token
            number = self.ids.get(text, vocabulary.roles.get(role, self._model_config.get(f"{key}_id")))
            if type(number) is int:
                roles[role] = number
        # llama.cpp can put only its `bos` before a text, and only its `eos` after it.
        if len(vocabulary.before) == 1:
            roles["bos"] = int(vocabulary.before[0])
        if len(vocabulary.after) > 1:
            raise no_equal("a post-processor that adds several tokens after a text")
        if vocabulary.after:
            roles["separator"] = int(vocabulary.after[0])
        # Generation stops at any of these. Without them a chat model's answer runs on.
        generation = self._saved.json("generation_config.json")
        stated = [
            vocabulary.after,
            roles.get("eos"),
            generation.get("eos_token_id"),
            self._model_config.get("eos_token_id"),
        ]
        listed = [number for entry in stated for number in (entry if isinstance(entry, list) else [entry])]
        stops = list(dict.fromkeys(number for number in listed if type(number) is int))
        if len(stops) > 3:
            self.notes.append(
                "GGUF names three tokens that end generation. The model has more: "
                f"{some_of(map(str, stops[3:]))}."
            )
        return roles | dict(zip(("eos", "eot", "eom"), stops, strict=False))

    def _added_at_the_ends(self, roles: Mapping[str, int]) -> dict[str, Value]:
        """Gives the keys that say whether a token is added before or after the text."""
        vocabulary = self._vocabulary
        adds_bos = bool(vocabulary.before or self._config.get("add_bos_token", vocabulary.usually_adds_bos))
        if len(vocabulary.before) > 1:
            adds_bos = False
            start = "".join(vocabulary.tokens[number] for number in vocabulary.before)[:200]
            self.notes.append(
                f"This tokenizer starts each text with {start}, and llama.cpp cannot. A chat template writes "
                "it out, but a plain prompt should begin with it."
            )
        keys: dict[str, Value] = {
            Keys.Tokenizer.ADD_BOS: "bos" in roles and adds_bos,
            Keys.Tokenizer.ADD_EOS: "eos" in roles
            and bool(vocabulary.after or self._config.get("add_eos_token")),
        }
        if vocabulary.after:
            # To rerank, llama.cpp ends the query with `eos`, and may add the separator to that.
            keys[Keys.Tokenizer.ADD_SEP] = vocabulary.doubles_separator
        return keys

    def _suppressed(self) -> dict[str, Value]:
        """Gives the key for the tokens that the model's authors forbid it to generate."""
        stated = self._saved.json("generation_config.json").get("suppress_tokens") or ()
        numbers = [number for number in stated if type(number) is int and 0 <= number < self._rows]
        return {"tokenizer.ggml.suppress_tokens": numbers} if numbers else {}

    def _templates(self) -> Iterator[tuple[str, str]]:
        """Yields each chat template with its name. A later one replaces an earlier one of the same name."""
        for config in (self._saved.json("chat_template.json"), self._config):
            given = config.get("chat_template") or []
            if isinstance(given, str):
                given = [{"name": "default", "template": given}]
            for entry in given:
                if not isinstance(entry["template"], str):
                    raise TypeError("a chat template is not text")
                yield re.sub(r"\W", "_", entry["name"]), entry["template"]
        for path, blob in self._saved.files.items():
            if found := _TEMPLATE_FILE.fullmatch(path):
                if blob.size > MAX_TEMPLATE_BYTES:
                    raise HubconvError(
                        f"{path} is over {MAX_TEMPLATE_BYTES:,} bytes.", "Check that it is a chat template."
                    )
                # As transformers reads it: in text mode, where CRLF is LF.
                yield found[2] or "default", blob.read(0, blob.size).decode("utf-8-sig").replace("\r\n", "\n")


def no_tokenizer(*remedies: Phrase) -> HubconvError:
    return HubconvError(
        "A GGUF holds its tokenizer, and the source has no tokenizer.json, nor another file that hubconv "
        f"reads one from ({', '.join(READERS)}).",
        "Save the tokenizer beside the weights with `save_pretrained`.",
        *remedies,
    )


def _main_file(files: Mapping[str, Blob], rows: int) -> str:
    name = next((name for name in TOKENIZER_FILES if name in files), None)
    if name is None:
        raise no_tokenizer()
    if rows > MAX_TOKENS or files[name].size > MAX_TOKENIZER_BYTES:
        raise HubconvError(
            f"{name} is over {MAX_TOKENIZER_BYTES:,} bytes, or the model has over {MAX_TOKENS:,} tokens.",
            "Choose a target other than GGUF.",
        )
    return name
