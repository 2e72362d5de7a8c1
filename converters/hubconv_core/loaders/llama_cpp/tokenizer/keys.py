"""A GGUF's `tokenizer.*` keys: the vocabulary, the tokens with a role, and chat templates."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gguf import Keys, TokenType

from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError, InvalidFile, some_of
from hubconv_core.formats import json_file
from hubconv_core.formats.gguf import Value
from hubconv_core.loaders.llama_cpp.tokenizer.pre_tokenizers import CASE_SENSITIVE, no_equal, steps
from hubconv_core.loaders.llama_cpp.tokenizer.vocabulary import (
    UNMERGED_SCORE,
    TokenizerRules,
    Vocabulary,
    from_sentencepiece,
    from_tokenizer_json,
)
from hubconv_core.source.tokenizer_files import MAX_TOKENIZER_BYTES

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")
MAX_TEMPLATE_BYTES = 1_000_000
MAX_TOKENS = 1_000_000
_MAX_TOKENS_WITHOUT_ROWS = 1000
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_ID_KEYS = {
    "bos": Keys.Tokenizer.BOS_ID,
    "eos": Keys.Tokenizer.EOS_ID,
    "eot": Keys.Tokenizer.EOT_ID,
    "eom": Keys.Tokenizer.EOM_ID,
    "unknown": Keys.Tokenizer.UNK_ID,
    "padding": Keys.Tokenizer.PAD_ID,
}
_TEMPLATE_FILE = re.compile(r"(chat_template|additional_chat_templates/([\w-]{1,40}))\.jinja")


def tokenizer_keys(
    files: Mapping[str, Blob], model_config: Mapping[str, Any], rules: TokenizerRules, rows: int
) -> tuple[dict[str, Value], list[str]]:
    """Gives the keys, and notes for the user. The tokens are padded to the embedding's `rows`."""
    name = next((name for name in TOKENIZER_FILES if name in files), None)
    if name is None:
        raise HubconvError(
            "A GGUF holds its tokenizer, and the source has no tokenizer.json or tokenizer.model.",
            "Save the tokenizer beside the weights with `save_pretrained`.",
        )
    if rows > MAX_TOKENS or files[name].size > MAX_TOKENIZER_BYTES:
        raise HubconvError(
            f"{name} is over {MAX_TOKENIZER_BYTES:,} bytes, or the model has over {MAX_TOKENS:,} tokens.",
            "Choose a target other than GGUF.",
        )
    try:
        return _Tokenizer(files, model_config, rules, rows).keys()
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InvalidFile(
            f"{name} or the settings beside it are malformed ({repr(error)[:200]}).", "Download them again."
        ) from error


class _Tokenizer:
    def __init__(
        self, files: Mapping[str, Blob], model_config: Mapping[str, Any], rules: TokenizerRules, rows: int
    ) -> None:
        self._files = files
        self._rows = rows
        self._model_config = model_config
        self._notes: list[str] = []
        self._config = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        described = self._json("tokenizer.json")
        self._post_processor = described.get("post_processor")
        self._vocabulary = (
            from_tokenizer_json(described, rules) if "tokenizer.json" in files else self._sentencepiece()
        )
        for number, token in self._config.get("added_tokens_decoder", {}).items():
            if int(number) not in self._vocabulary.added:
                self._vocabulary.add(int(number), token)
        if self._vocabulary.keys.get(Keys.Tokenizer.PRE) in CASE_SENSITIVE:
            self._notes.append(
                "llama.cpp knows only ASCII capitals in this tokenizer's split, so it cuts a few words with "
                "others differently."
            )
        if self._vocabulary.keys.get(Keys.Tokenizer.ADD_PREFIX) and not self._config.get("legacy"):
            self._notes.append(
                "llama.cpp puts a space before the text that follows a special token, and this tokenizer "
                "only at the very start. So a chat prompt gets slightly different tokens."
            )
        self._ids = {token: number for number, token in self._vocabulary.tokens.items()}

    def keys(self) -> tuple[dict[str, Value], list[str]]:
        vocabulary = self._vocabulary
        numbers = range(self._rows)
        templates = dict(self._templates())
        roles = self._roles()
        self._check_tokens_have_rows([*templates.values(), vocabulary.tokens.get(roles.get("eos", -1), "")])
        usual_types = [
            TokenType.NORMAL if number in vocabulary.tokens else TokenType.UNUSED for number in numbers
        ]
        keys: dict[str, Value] = {
            Keys.Tokenizer.MODEL: vocabulary.model,
            **vocabulary.keys,
            Keys.Tokenizer.LIST: [vocabulary.tokens.get(number) or f"[PAD{number}]" for number in numbers],
            Keys.Tokenizer.TOKEN_TYPE: [int(vocabulary.types.get(n, usual_types[n])) for n in numbers],
            **self._added_at_the_ends(roles),
            **{_ID_KEYS[role]: number for role, number in roles.items() if number in numbers},
        }
        if vocabulary.scores is not None:
            keys[Keys.Tokenizer.SCORES] = [
                vocabulary.scores.get(number, UNMERGED_SCORE) for number in numbers
            ]
        for name, template in templates.items():
            if name == "default":
                keys[Keys.Tokenizer.CHAT_TEMPLATE] = template
            else:
                keys[Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name)] = template
        if named := [name for name in templates if name != "default"]:
            keys[Keys.Tokenizer.CHAT_TEMPLATES] = named
        return keys, self._notes

    def _json(self, name: str) -> dict[str, Any]:
        if name not in self._files:
            return {}
        return json_file.read_object(self._files[name], MAX_TOKENIZER_BYTES, 4 * MAX_TOKENS)

    def _sentencepiece(self) -> Vocabulary:
        vocabulary = from_sentencepiece(self._files["tokenizer.model"])
        for text, number in self._json("added_tokens.json").items():
            vocabulary.add(number, {"content": text})
        self._config.setdefault("add_bos_token", True)
        return vocabulary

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
            self._notes.append(
                f"Tokens without a row in the embedding were left out: {some_of(beyond.values())}."
            )

    def _roles(self) -> dict[str, int]:
        roles = {}
        for key, role in _ROLES.items():
            token = self._config.get(key) or ""
            text = token["content"] if isinstance(token, dict) else token
            number = self._ids.get(text, self._model_config.get(f"{key}_id"))
            if type(number) is int:
                roles[role] = number
        # Generation stops at any of these. Without them a chat model's answer runs on.
        generation = self._json("generation_config.json")
        stated = [roles.get("eos"), generation.get("eos_token_id"), self._model_config.get("eos_token_id")]
        listed = [number for entry in stated for number in (entry if isinstance(entry, list) else [entry])]
        stops = list(dict.fromkeys(number for number in listed if type(number) is int))
        if len(stops) > 3:
            self._notes.append(
                "GGUF names three tokens that end generation. The model has more: "
                f"{some_of(map(str, stops[3:]))}."
            )
        return roles | dict(zip(("eos", "eot", "eom"), stops, strict=False))

    def _added_at_the_ends(self, roles: dict[str, int]) -> dict[str, Value]:
        """Gives the keys that say whether a token is added before or after the text.

        A token that is added before it becomes the `bos` of `roles`.
        """
        before: list[int] = []
        after: list[int] = []
        for step in steps(self._post_processor):
            if step["type"] != "TemplateProcessing":
                continue
            side = before
            for piece in step["single"]:
                if "Sequence" in piece:
                    side = after
                else:
                    side += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
        if len(before) > 1 or after not in ([], [roles.get("eos")]):
            raise no_equal("a post-processor that adds more than a first and an end token")
        if before:
            roles["bos"] = int(before[0])
        return {
            Keys.Tokenizer.ADD_BOS: "bos" in roles and bool(before or self._config.get("add_bos_token")),
            Keys.Tokenizer.ADD_EOS: "eos" in roles and bool(after or self._config.get("add_eos_token")),
        }

    def _templates(self) -> Iterator[tuple[str, str]]:
        """Yields each chat template with its name. A later one replaces an earlier one of the same name."""
        for config in (self._json("chat_template.json"), self._config):
            given = config.get("chat_template") or []
            if isinstance(given, str):
                given = [{"name": "default", "template": given}]
            for entry in given:
                if not isinstance(entry["template"], str):
                    raise TypeError("a chat template is not text")
                yield re.sub(r"\W", "_", entry["name"]), entry["template"]
        for path, blob in self._files.items():
            if found := _TEMPLATE_FILE.fullmatch(path):
                if blob.size > MAX_TEMPLATE_BYTES:
                    raise HubconvError(
                        f"{path} is over {MAX_TEMPLATE_BYTES:,} bytes.", "Check that it is a chat template."
                    )
                # As transformers reads it: in text mode, where CRLF is LF.
                yield found[2] or "default", blob.read(0, blob.size).decode("utf-8-sig").replace("\r\n", "\n")
