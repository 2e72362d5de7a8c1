"""The texts that a model is run on: hubconv's own two, or one that the user gives."""

import hashlib
import json
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from hubconv.job.access import Access
from hubconv.job.given_files import open_given_file
from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Setting
from hubconv_core.receipt.records import NamedFile

MAX_TEXT_BYTES = 8_000_000


@dataclass(frozen=True)
class Piece:
    # For a chat, this is its plain form.
    text: str
    messages: Sequence[Mapping[str, Any]] = ()
    tools: Sequence[Mapping[str, Any]] | None = None


@dataclass(frozen=True)
class Text:
    name: str
    pieces: Sequence[Piece]
    # It does not depend on the line endings.
    sha256: str
    # None for hubconv's own.
    given: NamedFile | None = None


def measuring_text() -> Text:
    return _own("measuring")


def evaluation_text() -> Text:
    return _own("evaluation")


def given_text(place: str, access: Access) -> Text:
    blob, given = open_given_file(Setting("text"), place, access, most_bytes=MAX_TEXT_BYTES)
    try:
        text = blob.read(0, blob.size).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise HubconvError(f"{blob.name} is not UTF-8 text.", "Save it as plain text in UTF-8.") from None
    return Text(blob.name, [Piece(text)], _hash_of(text), NamedFile(**given.model_dump()))


def _own(name: str) -> Text:
    content = (files(__name__) / f"{name}.toml").read_text(encoding="utf-8")
    pieces = [_piece(entry) for entry in tomllib.loads(content)["pieces"]]
    return Text(f"hubconv's {name} text", pieces, _hash_of(content))


def _piece(entry: Mapping[str, Any]) -> Piece:
    if "text" in entry:
        return Piece(entry["text"])
    lines = [entry["tools"]] if "tools" in entry else []
    for message in entry["messages"]:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        lines.append(" ".join([f"{message['role'].capitalize()}:", message.get("content", ""), *calls]))
    return Piece("\n\n".join(lines), entry["messages"], json.loads(entry.get("tools", "null")))


def _hash_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
