"""README.md and its picture, and the description of a pull request."""

import re
from collections.abc import Iterator, Sequence
from urllib.parse import quote

import yaml

from hubconv.card import quality, tables
from hubconv.card.command import commands_for
from hubconv.card.groups import alternatives, grouped, recommended
from hubconv.card.metadata import metadata_for
from hubconv.card.owner_text import EarlierCard, hash_of, with_owner_text
from hubconv.card.readers import other_readers
from hubconv_core import markdown
from hubconv_core.loaders.base import loader_named
from hubconv_core.loaders.snippets import Location
from hubconv_core.receipt.naming import lora_suffix
from hubconv_core.receipt.records import RECEIPT_NAME, OutputRecord, Receipt, SourceRecord
from hubconv_core.tables.containers import Container
from hubconv_core.tables.loaders import LOADERS
from hubconv_core.tables.targets import TARGETS, capitalized
from hubconv_core.units import format_size

CARD_NAME = "README.md"
PICTURE_NAME = "hubconv-error.png"
DOCUMENT_NAMES = (CARD_NAME, PICTURE_NAME, RECEIPT_NAME)
_NO_CARD = EarlierCard()
_METHOD = (
    "Weight error is the norm of the change over the norm of the source's values, across the converted "
    "tensors. It is measured on every value, and it is not a test of the model's output."
)
_WITH_IMATRIX = (
    "An importance matrix raises it a little, since it spends precision where the output needs it."
)
_OUTDATED = (
    "A file that may be out of date comes from another version of the source than the newer ones here."
)
_BEFORE_MERGING = (
    "The commands below work once this is merged. Until then, add `--revision refs/pr/N` to a download, or "
    '`revision="refs/pr/N"` in Python, where N is the number of this pull request.'
)


def render_documents(
    records: Sequence[OutputRecord],
    location: Location | None = None,
    earlier: EarlierCard = _NO_CARD,
    *,
    overwrite: bool = False,
) -> dict[str, bytes]:
    """Gives the files that describe a folder. The receipt is last, as it marks the folder finished.

    There is no card among them if the `earlier` one must stay.
    """
    # A dry run renders nothing, and need not pay for importing Pillow.
    from hubconv.card.layers_picture import layers_picture
    from hubconv.card.sizes_picture import measure_drawn, sizes_picture

    location = location or Location()
    by_size = sizes_picture(records)
    picture = by_size or layers_picture(records)
    documents = {PICTURE_NAME: picture} if picture else {}
    receipt = Receipt(outputs=list(records), pushed_text_sha256=earlier.pushed_text_sha256)
    if earlier.stays(overwrite=overwrite):
        card_sha256 = earlier.card_sha256
    else:
        opening = "\n\n".join(_opening(records))
        sections = [
            "## Files",
            tables.choice_table(records, location),
            *_below_the_table(records),
            *([f"![{measure_drawn(records)} against size]({PICTURE_NAME})"] if by_size else []),
            *_running(records, location),
            "## Details",
            *_details(records, location, location, has_layers_picture=bool(picture and not by_size)),
        ]
        rest = "\n\n".join(sections)
        documents[CARD_NAME] = with_owner_text(opening, earlier.owner_text, rest)
        card_sha256 = hash_of(with_owner_text(opening, b"", rest))
    return {**documents, RECEIPT_NAME: receipt.model_copy(update={"card_sha256": card_sha256}).dump()}


def pull_request_description(records: Sequence[OutputRecord], location: Location) -> str:
    sections = [
        f"This adds weights converted from {_credits(records)} with hubconv. All new files are in "
        f"{markdown.code(location.folder + '/')}, so merging changes nothing that users load today.",
        tables.review_table(records),
        *_below_the_table(records),
        _BEFORE_MERGING,
        *_running(records, location),
        *_details(records, location, None, has_layers_picture=False),
    ]
    return "\n\n".join(sections)


def _opening(records: Sequence[OutputRecord]) -> Iterator[str]:
    names = dict.fromkeys(map(_model_name, records))
    targets = dict.fromkeys(capitalized(record.label) for record in records)
    yield f"---\n{yaml.safe_dump(metadata_for(records), sort_keys=False, allow_unicode=True)}---"
    yield "# " + markdown.text(f"{', '.join(names)} ({', '.join(targets)})")
    yield " ".join([f"Converted from {_credits(records)} with hubconv.", *_summary(records)])


def _summary(records: Sequence[OutputRecord]) -> Iterator[str]:
    first = records[0]
    weights = "language model's weights" if first.projector else "weights"
    if len(records) == 1:
        share = first.own_bytes / max(first.source_bytes, 1)
        yield markdown.text(f"{first.description[:1].upper()}{first.description[1:]}.")
        yield f"Its {weights} take {share:.0%} of the source's {format_size(first.source_bytes)}."
        if first.evaluation:
            yield f"Against the source: {markdown.text(quality.figures_of(first.evaluation))}."
    elif all(record.model == first.model for record in records):
        yield f"In the source, the {weights} take {format_size(max(each.source_bytes for each in records))}."


def _below_the_table(records: Sequence[OutputRecord]) -> Iterator[str]:
    yield from filter(None, [quality.method_note(records), tables.memory_note(records)])
    outdated = [_OUTDATED] if any(record.outdated for record in records) else []
    for note in (*outdated, *_common_notes(records)):
        yield f"> Note: {markdown.text(note)}"


def _common_notes(records: Sequence[OutputRecord]) -> list[str]:
    return [note for note in records[0].notes if all(note in record.notes for record in records)]


def _running(records: Sequence[OutputRecord], location: Location) -> Iterator[str]:
    """Gives one set of commands for each model and loader. Those for its other formats are folded away."""
    groups = alternatives(records)
    for group in groups:
        best = recommended(group)
        yield _heading(best) if len(groups) > 1 else "## Run it"
        if best.sources[1:]:
            yield "\n".join(_other_inputs(best))
        for record in group:
            yield from _evidence(record)
        kinds = grouped(group, lambda record: None if _differs_only_by_name(record) else id(record))
        for kind in sorted(kinds, key=lambda kind: best not in kind):
            shown = best if best in kind else recommended(kind)
            usage = list(_usage(shown, location, has_siblings=len(kind) > 1))
            yield "\n\n".join(usage) if shown is best else markdown.folded(f"With {shown.title}", usage)


def _differs_only_by_name(record: OutputRecord) -> bool:
    """Tells whether another type's commands would do, with one name changed."""
    has_one_name = record.own_bytes == sum(file.bytes for file in record.main_files)
    return has_one_name and TARGETS[record.target].container is Container.GGUF


def _heading(record: OutputRecord) -> str:
    which = _model_name(record) if record.loras else record.source.component or record.source.file
    return "## " + markdown.text(f"Run {which or _model_name(record)} with {LOADERS[record.loader].title}")


def _usage(record: OutputRecord, location: Location, *, has_siblings: bool) -> Iterator[str]:
    if has_siblings:
        yield f"This takes {markdown.code(record.title)}. For another type, change the name."
    yield loader_named(record.loader).usage(record, location)
    for name in other_readers(record):
        yield f"{LOADERS[name].title} reads the same files."
        yield loader_named(name).usage(record, location)


def _details(
    records: Sequence[OutputRecord],
    location: Location,
    links_to: Location | None,
    *,
    has_layers_picture: bool,
) -> Iterator[str]:
    measured = []
    if len(records) > 1:
        in_order = [record for group in alternatives(records) for record in group]
        measured.append(tables.comparison_table(in_order, _common_notes(records)))
    elif worst := tables.worst_tensors_table(records[0]):
        measured.append(worst)
    if has_layers_picture:
        measured.append(f"![Relative error by layer]({PICTURE_NAME})")
    if any(record.error for record in records):
        is_guided = any(record.options.imatrix for record in records)
        measured.append(f"{_METHOD} {_WITH_IMATRIX}" if is_guided else _METHOD)
    if measured:
        yield markdown.folded("Tensors and their error", measured)
    files = [f"`{RECEIPT_NAME}` lists every file with its SHA-256 hash, which `hubconv verify` checks."]
    has_shards = any(
        len({f.part for f in record.weight_files}) < len(record.weight_files) for record in records
    )
    if has_shards or len(records) == 1:
        files.insert(0, tables.file_table(records, links_to))
    for version, commands in commands_for(records, location).items():
        files += [
            f"To reproduce it, with hubconv {markdown.text(version)}:",
            markdown.block("sh", "\n".join(commands)),
        ]
    yield markdown.folded("Check or reproduce the files", files)


def _model_name(record: OutputRecord) -> str:
    suffix = lora_suffix(record.source, (lora.source for lora in record.loras))
    return record.source.name.rpartition("/")[2] + suffix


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
