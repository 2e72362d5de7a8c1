"""The card's front matter, by which the Hub files the repo. It describes the output, and not its source."""

import posixpath
import re
from collections.abc import Sequence
from urllib.parse import quote

from hubconv.card.readers import other_readers
from hubconv_core.hints import Use
from hubconv_core.loaders.base import loader_named
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.tables.containers import Container
from hubconv_core.tables.format_tags import names_a_file_format, names_a_quantization, program_named_by
from hubconv_core.tables.loaders import entries_of
from hubconv_core.tables.targets import TARGETS, format_of

_CHAT_TAG = "conversational"
_VISION_TASK = "image-text-to-text"
_VISION_TAGS = (
    "vision",
    "multimodal",
    "vlm",
    "image-to-text",
    "video-text-to-text",
    "any-to-any",
    _VISION_TASK,
)
_ADAPTER_TAGS = ("peft", "lora", "adapter")
_TASKS: dict[str, str] = {
    Use.CHAT: "text-generation",
    Use.COMPLETION: "text-generation",
    Use.EMBEDDING: "feature-extraction",
    Use.TOKEN_EMBEDDING: "feature-extraction",
    Use.RERANKING: "text-ranking",
}
_QUANTIZED_TYPE = re.compile(r"\b(F8|F4|[IU](8|16|32))")


def metadata_for(records: Sequence[OutputRecord]) -> dict[str, object]:
    metadata: dict[str, object] = {}
    tags: list[str] = []
    for record in records:
        metadata = {**_inherited(record), **metadata}
        tags += [*_inherited_tags(record), *_own_tags(record)]
    if task := _task(records, metadata.get("pipeline_tag")):
        metadata["pipeline_tag"] = task
    # A merge that is put beside the plain model does not turn the repo into a merge.
    plain = [record for record in records if not record.sources[1:]]
    if bases := list(
        dict.fromkeys(source.repo for record in plain or records for source in record.sources if source.repo)
    ):
        metadata["base_model"] = bases[0] if len(bases) == 1 else bases
        # The Hub has no relation for a copy, and would otherwise call it a fine-tune.
        metadata["base_model_relation"] = "quantized" if plain else "merge"
    is_gguf = TARGETS[records[0].target].container is Container.GGUF
    metadata["library_name"] = "gguf" if is_gguf else loader_named(records[0].loader).library_of(records[0])
    if any(TARGETS[record.target].quantizes for record in records):
        tags.append("quantized")
    metadata["tags"] = list(dict.fromkeys([*tags, "hubconv"]))
    return metadata


def _inherited(record: OutputRecord) -> dict[str, object]:
    # A fine-tune that states no licence is bound by its base's.
    source = record.base if record.base and "license" not in record.source.card else record.source
    link = str(source.card.get("license_link", "://"))
    if (
        source.repo
        and "://" not in link
        and link.removeprefix("./") not in [file.path for file in record.files]
    ):
        # It names a file that stayed behind.
        return {
            **source.card,
            "license_link": f"https://huggingface.co/{source.repo}/blob/{source.commit}/{quote(link)}",
        }
    return dict(source.card)


def _task(records: Sequence[OutputRecord], stated: object) -> object:
    """Gives the source's task, unless it states none, or one that needs an `mmproj` which is not here."""
    if stated and not (stated in _VISION_TAGS and all(map(_is_text_only, records))):
        return stated
    task = _TASKS.get(records[0].hints.use)
    if task == _TASKS[Use.CHAT] and any(record.projector for record in records):
        return _VISION_TASK
    return task if _is_text_only(records[0]) else None


def _is_text_only(record: OutputRecord) -> bool:
    return record.hints.use in _TASKS and record.weight_files == record.main_files


def _inherited_tags(record: OutputRecord) -> list[str]:
    tags = record.source.card.get("tags", [])
    return [tag for tag in ([tags] if isinstance(tags, str) else tags) if _still_holds(tag, record)]


def _still_holds(tag: str, record: OutputRecord) -> bool:
    if program := program_named_by(tag):
        readers = (record.loader, *other_readers(record))
        return any(entry.name in readers for entry in entries_of(program))
    if names_a_quantization(tag):
        is_copy = TARGETS[record.target].scheme is None
        return is_copy and any(_QUANTIZED_TYPE.search(file.format) for file in record.weight_files)
    if tag.lower() in _VISION_TAGS:
        return not _is_text_only(record)
    if tag.lower() in _ADAPTER_TAGS:
        return record.base is None and not record.hints.use
    if tag.lower() == _CHAT_TAG:
        return record.hints.use in ("", Use.CHAT)
    return not names_a_file_format(tag)


def _own_tags(record: OutputRecord) -> list[str]:
    tags = [format_of(record.target), *loader_named(record.loader).tags(record)]
    if _is_guided(record):
        tags.append("imatrix")
    has_template = any(posixpath.basename(file.path).startswith("chat_template.") for file in record.files)
    if record.hints.use == Use.CHAT or (
        has_template and record.hints.task in ("text-generation", "image-chat")
    ):
        tags.append(_CHAT_TAG)
    return tags


def _is_guided(record: OutputRecord) -> bool:
    scheme = TARGETS[record.target].scheme
    could_use_one = record.imatrix_file is not None or (scheme is not None and scheme.uses_importance)
    return record.options.imatrix is not None and could_use_one
