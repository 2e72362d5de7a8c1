"""The command that makes an output again."""

import shlex
from urllib.parse import quote

from hubconv_core import markdown
from hubconv_core.loaders.snippets import Location
from hubconv_core.receipt.records import GivenFile, OutputRecord, SourceRecord
from hubconv_core.source.tree import join
from hubconv_core.tables.lora_syntax import join_lora
from hubconv_core.tables.option import options_of
from hubconv_core.tables.options import OutputOptions, Recipe, SourceOptions


def command_for(record: OutputRecord, place: Location) -> str:
    source = record.source
    location = f"{source.repo}@{source.commit}" if source.repo else f"path/to/{source.name}"
    file = source.file
    if file and not source.repo and file.startswith(source.name):
        # The source was that file by itself.
        location = f"path/to/{file}"
        file = None
    values = {
        **vars(record.options),
        "to": (record.target,),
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
        if option.argument == "imatrix" and record.imatrix_file:
            value = _published(record.imatrix_file.path, place)
        words += option.as_words(value)
    return shlex.join(map(markdown.printable, words))


def _published(path: str, place: Location) -> str:
    return f"hf://{place.repo}/{quote(join(place.folder, path))}" if place.repo else f"./{path}"


def _location(source: SourceRecord) -> str:
    return source.pinned or f"path/to/{source.file or source.name}"
