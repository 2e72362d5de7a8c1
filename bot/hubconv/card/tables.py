"""The card's tables: one to choose a file by, and those of its details."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from hubconv.card.groups import alternatives, recommended
from hubconv.card.quality import agreement_text, kl_text
from hubconv_core import markdown
from hubconv_core.loaders.snippets import Location
from hubconv_core.receipt.records import FileRecord, OutputRecord
from hubconv_core.source.tree import join
from hubconv_core.tables.loaders import LOADERS
from hubconv_core.tables.targets import format_of
from hubconv_core.units import format_size

_MAX_FILE_ROWS = 200
_QUALITY = ("KL", "Same top token", "Weight error")
_HEADING = ("Format", "Loader", "File", "Size", "Memory", "Bits per weight", *_QUALITY, "Remark")
# Whoever reviews a pull request compares it with the weights that the repo has.
_HEADING_FOR_REVIEW = ("Format", "Loader", "Before", "After", *_QUALITY, "Memory", "File", "Remark")

Row = dict[str, str]


def percent(ratio: float) -> str:
    return f"{ratio * 100:.3g}%"


def choice_table(records: Sequence[OutputRecord], location: Location) -> str:
    rows = _choices(records, location)
    if all(LOADERS[record.loader].own_format == format_of(record.target) for record in records):
        rows = [row | {"Loader": ""} for row in rows]
    return _table(_HEADING, rows)


def review_table(records: Sequence[OutputRecord]) -> str:
    """Gives the table of a pull request. It has no links, which would lead nowhere until it is merged."""
    return _table(_HEADING_FOR_REVIEW, [{"After": row["Size"], **row} for row in _choices(records, None)])


def _choices(records: Sequence[OutputRecord], location: Location | None) -> list[Row]:
    """Gives a row for each output, and for each file that they share."""
    rows = []
    for group in alternatives(records):
        best = recommended(group) if len(group) > 1 else None
        rows += [_row(record, location, is_recommended=record is best) for record in group]
    shared = {
        **{record.projector: _projector_remark(record) for record in records if record.projector},
        **{record.imatrix_file: "Only for making other types" for record in records if record.imatrix_file},
    }
    for file, remark in shared.items():
        kind = "mmproj" if file.part else "imatrix"
        rows.append(
            {"Format": kind, "File": _link(file, location), "Size": format_size(file.bytes), "Remark": remark}
        )
    return rows


def memory_note(records: Sequence[OutputRecord]) -> str | None:
    """Says what the table's figures for memory count."""
    known = [record for record in records if record.hints.cache_context]
    if not known:
        return None
    weights = "the file, the `mmproj`," if any(record.projector for record in known) else "the file"
    caches = dict.fromkeys(
        f"{format_size(record.hints.cache_bytes)} at {record.hints.cache_context:,} tokens"
        for record in known
        if record.hints.cache_bytes
    )
    counted = f"{weights} and a 16-bit KV cache ({', '.join(caches)})" if caches else "the file alone"
    return f"Memory is {counted}, in RAM and GPU together. llama.cpp's working buffers come on top."


def _row(record: OutputRecord, location: Location | None, *, is_recommended: bool) -> Row:
    hints = record.hints
    remarks = ["**Recommended**"] if is_recommended else []
    if record.outdated:
        remarks.append("May be out of date")
    return {
        "Format": markdown.code(record.title),
        "Loader": markdown.text(record.loader),
        "File": ", ".join(_parts(record, location)),
        "Size": format_size(record.own_bytes),
        "Before": format_size(record.source_bytes),
        "After": f"{format_size(record.own_bytes)} ({record.own_bytes / max(record.source_bytes, 1):.0%})",
        "Memory": format_size(record.weight_bytes + hints.cache_bytes) if hints.cache_context else "",
        "Bits per weight": markdown.text(hints.bits_per_weight),
        "KL": markdown.text(kl_text(record.evaluation)) if record.evaluation else "",
        "Same top token": agreement_text(record.evaluation) if record.evaluation else "",
        "Weight error": percent(record.error.relative) if record.error else "none",
        "Remark": ". ".join(remarks),
    }


def _parts(record: OutputRecord, location: Location | None) -> Iterator[str]:
    """Links the first file of each part, from which a loader finds the rest."""
    projector = record.projector
    parts: dict[str | None, list[FileRecord]] = defaultdict(list)
    for file in record.weight_files:
        if file is not projector:
            parts[file.part].append(file)
    for first, *further in parts.values():
        yield _link(first, location) + (f" and {len(further)} more" if further else "")


def _projector_remark(record: OutputRecord) -> str:
    return f"For {markdown.text(' and '.join(record.hints.takes))}, beside any of the above"


def _link(file: FileRecord, location: Location | None) -> str:
    name = markdown.code(file.path)
    if location is None or not name.startswith("`"):
        return name
    path = quote(join(location.folder, file.path))
    root = f"https://huggingface.co/{location.repo}/resolve/main" if location.repo else "."
    return f"[{name}]({root}/{path})"


def _table(heading: Sequence[str], rows: Sequence[Row]) -> str:
    """Leaves out the columns that are empty."""
    columns = [name for name in heading if any(row.get(name) for row in rows)]
    return markdown.table(columns, ([row.get(name, "") for name in columns] for row in rows))


def comparison_table(records: Sequence[OutputRecord], common_notes: Sequence[str]) -> str:
    """Gives what differs between several outputs, one to a row."""
    rows = []
    for record in records:
        worst = (
            next(iter(record.error.worst.items()), None) if record.error and record.error.relative else None
        )
        rows.append(
            {
                "Format": markdown.code(record.title),
                "What it is": markdown.text(record.description),
                "Tensor types": markdown.text(record.weight_files[0].format if record.weight_files else ""),
                "Worst tensor": f"{markdown.code(worst[0])}, {percent(worst[1])}" if worst else "",
                "Notes": " ".join(markdown.text(note) for note in record.notes if note not in common_notes),
            }
        )
    return _table(list(rows[0]), rows)


def worst_tensors_table(record: OutputRecord) -> str | None:
    if not record.error or not record.error.relative:
        return None
    rows = [(markdown.code(name), percent(error)) for name, error in record.error.worst.items()]
    return markdown.table(("Worst tensors", "Error"), rows)


def file_table(records: Sequence[OutputRecord], location: Location | None) -> str:
    files = list(dict.fromkeys(file for record in records for file in record.weight_files))
    rows = [
        (_link(f, location), format_size(f.bytes), markdown.text(f.format)) for f in files[:_MAX_FILE_ROWS]
    ]
    if rest := files[_MAX_FILE_ROWS:]:
        rows.append((f"{len(rest)} more", format_size(sum(file.bytes for file in rest)), ""))
    return markdown.table(("File", "Size", "Format"), rows)
