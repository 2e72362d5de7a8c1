"""The command that makes an output again."""

import shlex
from collections import defaultdict
from collections.abc import Hashable, Sequence
from urllib.parse import quote

from hubconv.card.groups import grouped
from hubconv_core import markdown
from hubconv_core.loaders.snippets import Location
from hubconv_core.receipt.records import GivenFile, OutputRecord, SourceRecord
from hubconv_core.source.tree import join
from hubconv_core.tables.lora_syntax import join_lora
from hubconv_core.tables.option import options_of
from hubconv_core.tables.options import OutputOptions, Recipe, SourceOptions


def commands_for(records: Sequence[OutputRecord], place: Location) -> dict[str, list[str]]:
    """Gives the commands by hubconv's version. Outputs that one command makes in one folder get one."""
    # A type that the importance matrix does not change has no copy of its own.
    copies = {record.options.imatrix: record.imatrix_file for record in records if record.imatrix_file}

    def command(group: Sequence[OutputRecord], to: str) -> str:
        copy = copies.get(group[0].options.imatrix)
        return _command(group[0], to, _published(copy.path, place) if copy else None)

    def company(record: OutputRecord) -> Hashable:
        return (record.hubconv, command([record], "")) if record.shares_folder else id(record)

    commands = defaultdict(list)
    for group in grouped(records, company):
        targets = dict.fromkeys(record.target for record in group)
        commands[group[0].hubconv].append(command(group, ",".join(targets)))
    return commands


def _command(record: OutputRecord, to: str, imatrix: str | None) -> str:
    source = record.source
    location = f"{source.repo}@{source.commit}" if source.repo else f"path/to/{source.name}"
    file = source.file
    if file and not source.repo and file.startswith(source.name):
        # The source was that file by itself.
        location = f"path/to/{file}"
        file = None
    values = {
        **vars(record.options),
        "to": (to,),
        "imatrix": imatrix or record.options.imatrix,
        "loader": record.loader,
        "file": file,
        "component": source.component,
        "onto": _location(record.base) if record.base else None,
        "lora": tuple(
            join_lora(_location(lora.source), f"{lora.strength:g}", lora.component) for lora in record.loras
        ),
        "skip_unmatched": record.skip_unmatched,
    }
    words = ["hubconv", "convert", location]
    for option in options_of(OutputOptions, SourceOptions, Recipe):
        value = values.get(option.argument, option.default)
        if isinstance(value, GivenFile):
            value = value.address or f"path/to/{value.name}"
        words += option.as_words(value)
    return shlex.join(map(markdown.printable, words))


def _published(path: str, place: Location) -> str:
    return f"hf://{place.repo}/{quote(join(place.folder, path))}" if place.repo else f"./{path}"


def _location(source: SourceRecord) -> str:
    return source.pinned or f"path/to/{source.file or source.name}"
