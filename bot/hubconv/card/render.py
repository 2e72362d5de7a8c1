"""README.md and its picture."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from urllib.parse import quote

import yaml

from hubconv.card.command import command_for
from hubconv.card.readers import inherited_tags, other_readers
from hubconv_core import markdown
from hubconv_core.loaders.base import loader_named
from hubconv_core.loaders.snippets import Location
from hubconv_core.receipt.naming import lora_suffix
from hubconv_core.receipt.records import RECEIPT_NAME, OutputRecord, Receipt, SourceRecord
from hubconv_core.tables.containers import Container
from hubconv_core.tables.loaders import LOADERS
from hubconv_core.tables.targets import TARGETS, capitalized, format_of, label_of
from hubconv_core.units import format_size

CARD_NAME = "README.md"
PICTURE_NAME = "hubconv-error.png"
DOCUMENT_NAMES = (CARD_NAME, PICTURE_NAME, RECEIPT_NAME)
_MAX_FILE_ROWS = 200
_METHOD = (
    "Weight error is the norm of the change over the norm of the source's values, across the converted "
    "tensors. It is measured on every value, and it is not a test of the model's output."
)
_BEFORE_MERGING = (
    "The commands below work once this is merged. Until then, add `--revision refs/pr/N` to a download, or "
    '`revision="refs/pr/N"` in Python, where N is the number of this pull request.'
)


def render_documents(
    records: Sequence[OutputRecord], location: Location | None = None, kept_card: Receipt | None = None
) -> dict[str, bytes]:
    """Gives the files that describe a folder. The receipt is last, as it marks the folder finished.

    `kept_card` is the older receipt of a folder whose card was edited and must stay.
    """
    # A dry run renders nothing, and need not pay for importing Pillow.
    from hubconv.card.picture import error_picture

    picture = error_picture(records)
    documents = {PICTURE_NAME: picture} if picture else {}
    if kept_card:
        card_sha256 = kept_card.card_sha256
    else:
        sections = _sections(records, location or Location(), has_picture=picture is not None)
        documents[CARD_NAME] = ("\n\n".join(sections) + "\n").encode()
        card_sha256 = hashlib.sha256(documents[CARD_NAME]).hexdigest()
    return {**documents, RECEIPT_NAME: Receipt(card_sha256=card_sha256, outputs=list(records)).dump()}


def pull_request_description(records: Sequence[OutputRecord], location: Location) -> str:
    sections = [
        f"This adds weights converted from {_credits(records)} with hubconv. All new files are in "
        f"{markdown.code(location.folder + '/')}, so merging changes nothing that users load today.",
        _BEFORE_MERGING,
        summary_table(records),
        file_table(records),
        *(section for record in records for section in _output_sections(record, location)),
        _METHOD,
    ]
    return "\n\n".join(sections)


def summary_table(records: Sequence[OutputRecord]) -> str:
    rows = [
        (
            markdown.code(record.target),
            markdown.text(record.loader),
            format_size(record.source_bytes),
            f"{format_size(record.weight_bytes)} ({record.weight_bytes / max(record.source_bytes, 1):.0%})",
            percent(record.error.relative) if record.error else "none",
        )
        for record in records
    ]
    heading = ("Format", "Loader", "Before", "After", "Weight error")
    bits = [markdown.text(record.hints.bits_per_weight) for record in records]
    if any(bits):
        return markdown.table(
            (*heading, "Bits per weight"), [(*row, each) for row, each in zip(rows, bits, strict=True)]
        )
    return markdown.table(heading, rows)


def file_table(records: Sequence[OutputRecord]) -> str:
    files = [file for record in records for file in record.weight_files]
    rows = [
        (markdown.code(f.path), format_size(f.bytes), markdown.text(f.format)) for f in files[:_MAX_FILE_ROWS]
    ]
    if rest := files[_MAX_FILE_ROWS:]:
        rows.append((f"{len(rest)} more", format_size(sum(file.bytes for file in rest)), ""))
    return markdown.table(("File", "Size", "Format"), rows)


def percent(ratio: float) -> str:
    return f"{ratio * 100:.3g}%"


def _sections(records: Sequence[OutputRecord], location: Location, *, has_picture: bool) -> Iterator[str]:
    names = dict.fromkeys(map(_model_name, records))
    targets = dict.fromkeys(capitalized(label_of(record.target)) for record in records)
    yield f"---\n{yaml.safe_dump(_metadata(records), sort_keys=False, allow_unicode=True)}---"
    yield "# " + markdown.text(f"{', '.join(names)} ({', '.join(targets)})")
    yield f"Converted from {_credits(records)} with hubconv."
    yield summary_table(records)
    yield "## Files"
    yield file_table(records)
    yield f"`{RECEIPT_NAME}` lists every file with its SHA-256 hash, which `hubconv verify` checks."
    for record in records:
        yield from _output_sections(record, location)
    if any(record.error for record in records):
        yield "## How error is measured"
        yield _METHOD
    if has_picture:
        yield f"![Relative error by layer]({PICTURE_NAME})"


def _model_name(record: OutputRecord) -> str:
    suffix = lora_suffix(record.source, (lora.source for lora in record.loras))
    return record.source.name.rpartition("/")[2] + suffix


def _output_sections(record: OutputRecord, location: Location) -> Iterator[str]:
    which = _model_name(record) if record.loras else record.source.component or record.source.file
    yield "## " + markdown.text(f"{record.target} for {record.loader}" + (f": {which}" if which else ""))
    yield markdown.text(f"{record.description[:1].upper()}{record.description[1:]}.")
    if record.sources[1:]:
        yield "\n".join(_other_inputs(record))
    if record.outdated:
        yield "> Note: This may be out of date. Newer files here come from another version of the source."
    for note in record.notes:
        yield f"> Note: {markdown.text(note)}"
    yield from _evidence(record)
    yield loader_named(record.loader).usage(record, location)
    for name in other_readers(record):
        yield f"{LOADERS[name].title} reads the same files."
        yield loader_named(name).usage(record, location)
    if record.error and record.error.relative:
        rows = [(markdown.code(name), percent(error)) for name, error in record.error.worst.items()]
        yield markdown.table(("Worst tensors", "Error"), rows)
    yield f"To reproduce it, with hubconv {markdown.text(record.hubconv)}:"
    yield markdown.block("sh", command_for(record, location))


def _evidence(record: OutputRecord) -> Iterator[str]:
    if finding := record.hints.evidence:
        yield f"**Evidence:** {markdown.text(finding)}. Simulated in torch, with inputs quantized too."
    for file in record.files:
        if file.path.rpartition("/")[2] == record.hints.evidence_picture:
            yield f"![The original on the left, the quantized model on the right]({quote(file.path)})"


def _credits(records: Sequence[OutputRecord]) -> str:
    return ", ".join(dict.fromkeys(_credit(record.source) for record in records))


def _other_inputs(record: OutputRecord) -> Iterator[str]:
    roles = [("Merged onto", record.base)] if record.base else []
    for lora in record.loras:
        place = f" on {markdown.code(lora.component)}" if lora.component else ""
        roles.append((f"LoRA{place} at strength {lora.strength:g}:", lora.source))
    for role, source in roles:
        licence = source.card.get("license_name") or source.card.get("license")
        yield f"- {role} {_credit(source)}" + (f", licensed {markdown.text(str(licence))}" if licence else "")


def _credit(source: SourceRecord) -> str:
    if not source.repo or not re.fullmatch(r"[\w./-]+@\w+", f"{source.repo}@{source.commit}"):
        return markdown.code(source.name)
    url = f"https://huggingface.co/{source.repo}/tree/{source.commit}"
    return f"[{markdown.text(source.repo)}]({url}) at commit `{str(source.commit)[:12]}`"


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


def _metadata(records: Sequence[OutputRecord]) -> dict[str, object]:
    metadata: dict[str, object] = {}
    tags: list[str] = []
    for record in records:
        metadata = {**_inherited(record), **metadata}
        tags += [*inherited_tags(record), format_of(record.target)]
        tags += loader_named(record.loader).tags(record)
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
