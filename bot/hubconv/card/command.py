"""The command that makes an output again."""

import shlex
from collections import defaultdict
from collections.abc import Hashable, Sequence
from urllib.parse import quote

from hubconv.card.groups import grouped
from hubconv_core import markdown
from hubconv_core.loaders.snippets import Location
from hubconv_core.receipt.records import NamedFile, OutputRecord, SourceRecord
from hubconv_core.source.tree import join
from hubconv_core.tables.lora_syntax import join_lora
from hubconv_core.tables.option import options_of
from hubconv_core.tables.options import (
    MEASURE_NOW,
    NO_IMATRIX,
    EvaluatingOptions,
    MeasuringOptions,
    Recipe,
    SourceOptions,
)
from hubconv_core.tables.targets import format_of


def commands_for(records: Sequence[OutputRecord], place: Location) -> dict[str, list[str]]:
    """Gives the commands by hubconv's version. Outputs that one command makes in one folder get one."""
    # A type that the importance matrix does not change has no copy of its own.
    copies = {record.options.imatrix: record.imatrix_file for record in records if record.imatrix_file}

    def command(record: OutputRecord, targets: Sequence[str]) -> str:
        copy = copies.get(record.options.imatrix)
        return _command(record, targets, _published(copy.path, place) if copy else None)

    def company(record: OutputRecord) -> Hashable:
        return (record.hubconv, command(record, ())) if record.shares_folder else id(record)

    commands = defaultdict(list)
    for group in grouped(records, company):
        commands[group[0].hubconv].append(command(group[0], words_for_targets(group)))
    return commands


def words_for_targets(records: Sequence[OutputRecord]) -> list[str]:
    """Gives the `--to`, and any `--fit`, that ask for these outputs."""
    names = dict.fromkeys(format_of(record.target) if record.fit else record.target for record in records)
    sizes = dict.fromkeys(record.fit for record in records if record.fit)
    return ["--to", ",".join(names), *(["--fit", ",".join(sizes)] if sizes else [])]


def _measuring_values(record: OutputRecord, published: str | None) -> dict[str, object]:
    """Gives the options that decide which importance matrix is used, and what the model is run on."""
    given = record.options.imatrix
    values: dict[str, object] = {"imatrix": published or given}
    if record.evaluation:
        values |= {"evaluate": True, "text": record.evaluation.text}
    if given is None and record.fit:
        values["imatrix"] = NO_IMATRIX
    elif given and given.measured and not published:
        values |= {"imatrix": MEASURE_NOW, "text": given.measured.text}
    return values


def _command(record: OutputRecord, targets: Sequence[str], imatrix: str | None) -> str:
    source = record.source
    location = f"{source.repo}@{source.commit}" if source.repo else f"path/to/{source.name}"
    file = source.file
    if file and not source.repo and file.startswith(source.name):
        # The source was that file by itself.
        location = f"path/to/{file}"
        file = None
    values = {
        **vars(record.options),
        **_measuring_values(record, imatrix),
        "fit": (),
        "loader": record.loader,
        "file": file,
        "component": source.component,
        "onto": _location(record.base) if record.base else None,
        "lora": tuple(
            join_lora(_location(lora.source), f"{lora.strength:g}", lora.component) for lora in record.loras
        ),
        "skip_unmatched": record.skip_unmatched,
    }
    words = ["hubconv", "convert", location, *targets]
    for option in options_of(SourceOptions, Recipe, EvaluatingOptions, MeasuringOptions):
        value = values.get(option.argument, option.default)
        if isinstance(value, NamedFile):
            value = value.address or f"path/to/{value.name}"
        words += option.as_words(value)
    return shlex.join(map(markdown.printable, words))


def _published(path: str, place: Location) -> str:
    return f"hf://{place.repo}/{quote(join(place.folder, path))}" if place.repo else f"./{path}"


def _location(source: SourceRecord) -> str:
    return source.pinned or f"path/to/{source.file or source.name}"
