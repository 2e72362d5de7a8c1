"""The files of a tokenizer, and generation_config.json, from the keys of a GGUF."""

import json
import re
from collections.abc import Mapping
from typing import Any

from gguf import Keys, TokenType

from hubconv_core.formats import json_file
from hubconv_core.formats.gguf import value_of
from hubconv_core.loaders.llama_cpp.restoring.config import shortened
from hubconv_core.loaders.llama_cpp.restoring.tokenizer_models import Described, stages_of
from hubconv_core.loaders.llama_cpp.stated import StoredModel
from hubconv_core.loaders.llama_cpp.tokenizer.keys import ID_KEYS, ROLES

_ADDED_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
# What llama.cpp assumes for each algorithm where a file does not say.
_USUAL_IDS = {
    "llama": {"bos": 1, "eos": 2, "unknown": 0},
    "bert": {"bos": 101, "unknown": 100, "separator": 102, "padding": 0},
    "t5": {"eos": 1, "unknown": 2, "padding": 0},
}
_SPLITS_THAT_ADD_BOS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2", "tekken", "pixtral")
# llama.cpp ends generation at these whatever the keys say, and so many files do not list them.
_ENDS_OF_TURN = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<end_of_turn>",
    "<turn|>",
    "<|return|>",
    "<|call|>",
)
_SAMPLING = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}
_NAMED_TEMPLATE = re.compile(r"tokenizer\.chat_template\.(\w{1,40})", re.ASCII)


class RestoredTokenizer:
    def __init__(self, fields: Mapping[str, bytes], stored: StoredModel) -> None:
        self._stored = stored
        self._keys = {
            key: value_of(each)
            for key, each in fields.items()
            if key.startswith("tokenizer.") or key in _SAMPLING
        }
        self._algorithm = str(self._keys.get(Keys.Tokenizer.MODEL))
        tokens = self._keys.get(Keys.Tokenizer.LIST, [])
        types = self._keys.get(Keys.Tokenizer.TOKEN_TYPE, [TokenType.NORMAL] * len(tokens))
        # The rest only pad the vocabulary to the embedding's rows.
        used = max((number + 1 for number, kind in enumerate(types) if kind != TokenType.UNUSED), default=0)
        self._types = types[:used]
        self._tokens = tokens[:used]
        stated = {role: self._keys[key] for role, key in ID_KEYS.items() if key in self._keys}
        ids = _USUAL_IDS.get(self._algorithm, {}) | stated
        self._ids = {role: number for role, number in ids.items() if 0 <= number < used}
        self._stages = stages_of(self._keys, self._tokens, self._types, self._ids.get("unknown"))

    def ids_for_config(self) -> dict[str, object]:
        return {f"{key}_id": self._ids.get(role) for key, role in ROLES.items() if role != "unknown"}

    def files(self) -> dict[str, bytes]:
        files = {
            "tokenizer.json": json.dumps(self._description(), ensure_ascii=False).encode(),
            "tokenizer_config.json": json_file.dump(self._settings()),
        }
        if Keys.LLM.POOLING_TYPE not in self._stored.keys:
            files["generation_config.json"] = json_file.dump(self._generation())
        for key, template in self._keys.items():
            if key == Keys.Tokenizer.CHAT_TEMPLATE:
                files["chat_template.jinja"] = str(template).encode()
            elif (named := _NAMED_TEMPLATE.fullmatch(key)) and named[1] != "rerank":
                files[f"additional_chat_templates/{named[1]}.jinja"] = str(template).encode()
        return files

    def _description(self) -> Described:
        added = [
            {
                "id": number,
                "content": self._tokens[number],
                **dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False),
                "special": kind != TokenType.USER_DEFINED,
            }
            for number, kind in enumerate(self._types)
            if kind in _ADDED_TYPES
        ]
        return {
            "version": "1.0",
            "added_tokens": added,
            **self._stages,
            "post_processor": self._post_processor(),
        }

    def _ends(self) -> tuple[list[int], list[int]]:
        """Gives the tokens that llama.cpp puts before and after a text."""
        if self._algorithm == "bert":
            return [self._ids["bos"]], [self._ids["separator"]]
        usually_adds_bos = (
            self._algorithm == "llama" or self._keys.get(Keys.Tokenizer.PRE) in _SPLITS_THAT_ADD_BOS
        )
        adds_bos = self._keys.get(Keys.Tokenizer.ADD_BOS, usually_adds_bos) and "bos" in self._ids
        adds_eos = self._keys.get(Keys.Tokenizer.ADD_EOS, self._algorithm == "t5") and "eos" in self._ids
        return [self._ids["bos"]] if adds_bos else [], [self._ids["eos"]] if adds_eos else []

    def _post_processor(self) -> Described:
        before, after = self._ends()
        second_type = int(self._has_token_types)

        def special(numbers: list[int], token_type: int = 0) -> list[Described]:
            return [{"SpecialToken": {"id": self._tokens[each], "type_id": token_type}} for each in numbers]

        single = [*special(before), {"Sequence": {"id": "A", "type_id": 0}}, *special(after)]
        doubles = self._algorithm != "bert" and self._keys.get(Keys.Tokenizer.ADD_SEP)
        second = [{"Sequence": {"id": "B", "type_id": second_type}}, *special(after, second_type)]
        return {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, *special(after if doubles else []), *second],
            "special_tokens": {
                self._tokens[each]: {"id": self._tokens[each], "ids": [each], "tokens": [self._tokens[each]]}
                for each in (*before, *after)
            },
        }

    @property
    def _has_token_types(self) -> bool:
        return bool(self._stored.keys.get(Keys.Tokenizer.TOKEN_TYPE_COUNT, 1) > 1)

    def _settings(self) -> Described:
        settings: Described = {
            # Any other class would replace parts of tokenizer.json with its own.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": self._stored.get(Keys.LLM.CONTEXT_LENGTH),
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **{key: self._tokens[self._ids[role]] for key, role in ROLES.items() if role in self._ids},
        }
        if self._has_token_types:
            settings["model_input_names"].append("token_type_ids")
        return settings

    def _generation(self) -> dict[str, Any]:
        stops = [self._ids[role] for role in ("eos", "eot", "eom") if role in self._ids]
        controls = (number for number, kind in enumerate(self._types) if kind == TokenType.CONTROL)
        stops += [number for number in controls if self._tokens[number] in _ENDS_OF_TURN]
        sampling = {name: shortened(self._keys[key]) for key, name in _SAMPLING.items() if key in self._keys}
        generation = {**self.ids_for_config(), "eos_token_id": list(dict.fromkeys(stops)) or None, **sampling}
        if sampling.keys() - {"repetition_penalty"}:
            generation["do_sample"] = sampling.get("temperature") != 0
        if Keys.LLM.DECODER_START_TOKEN_ID in self._stored.keys:
            generation["decoder_start_token_id"] = self._stored.get(Keys.LLM.DECODER_START_TOKEN_ID)
        return generation
