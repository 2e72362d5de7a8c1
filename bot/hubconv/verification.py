"""`hubconv.verify`: finds an output's receipt and source, and has the core check one against the other."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hubconv.failures import explaining_os_errors
from hubconv.local_folder import receipt_beside
from hubconv.request import Selection
from hubconv.results import OnProgress, Verification, reporter
from hubconv.sources import Access, open_source
from hubconv_core.blob import LocalBlob
from hubconv_core.errors import HubconvError
from hubconv_core.families.family import built_in
from hubconv_core.receipt import RECEIPT_NAME, OutputRecord, read_receipt
from hubconv_core.source.model import Model
from hubconv_core.source.tree import Tree
from hubconv_core.targets import find_target
from hubconv_core.verification import Verifier

MAX_PROBLEMS = 100


def verify(
    output: str | os.PathLike[str],
    against: str | os.PathLike[str] | None = None,
    *,
    onto: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    token: str | bool | None = None,
    progress: OnProgress | None = None,
    cancel: threading.Event | None = None,
) -> Verification:
    """Check an output's hashes, and every tensor against the source.

    The source is `against`, or else the Hub commit in the receipt, and likewise for `onto` and `lora`.
    Damage is reported in the result;
    `HubconvError` means that the check could not be made.
    """
    access = Access(token, cancel)
    watch = reporter("verifying", progress, cancel)
    with explaining_os_errors():
        tree, records = open_output(os.fspath(output), access)
        sources = [_expected(record, against, onto, lora, access) for record in records]
        verifier = Verifier(tree, watch)
        verifier.check_files(records, tensors_follow=True)
        for record, source in zip(records, sources, strict=True):
            verifier.check_tensors(record, source)
    watch(verifier.total, verifier.total)
    return Verification(
        ok=not verifier.problems,
        problems=sorted(verifier.problems)[:MAX_PROBLEMS],
        files=verifier.files,
        tensors=verifier.tensors,
        compared=all(sources),
    )


def open_output(output: str, access: Access) -> tuple[Tree, list[OutputRecord]]:
    path = Path(output).expanduser()
    if path.is_file():
        return _open_file(path.absolute())
    source = open_source(Selection.of(source=output), access)
    prefix = f"{source.choice.component}/" if source.choice.component else ""
    files = {
        name.removeprefix(prefix): blob for name, blob in source.tree.files.items() if name.startswith(prefix)
    }
    if RECEIPT_NAME not in files:
        nested = [name.rpartition("/")[0] for name in files if name.endswith(f"/{RECEIPT_NAME}")]
        remedy = f"Give one of its folders: {', '.join(nested)}" if nested else "Give an output of hubconv"
        raise HubconvError(f"{source.record.name} has no receipt ({RECEIPT_NAME}). {remedy}.")
    return Tree(files), _nonempty(read_receipt(files[RECEIPT_NAME]).outputs, source.record.name)


def _open_file(path: Path) -> tuple[Tree, list[OutputRecord]]:
    for receipt in (receipt_beside(path), *(folder / RECEIPT_NAME for folder in path.parents[:3])):
        if receipt.is_file():
            name = path.relative_to(receipt.parent).as_posix()
            outputs = read_receipt(LocalBlob(receipt.name, receipt)).outputs
            outputs = _nonempty([o for o in outputs if any(file.path == name for file in o.files)], name)
            return files_of(outputs, receipt.parent), outputs
    raise HubconvError(
        f"{path.name} has no receipt ({receipt_beside(path).name}). Give an output of hubconv."
    )


def files_of(records: Sequence[OutputRecord], root: Path) -> Tree:
    paths = {file.path: root / file.path for record in records for file in record.files}
    return Tree({name: LocalBlob(name, path) for name, path in paths.items() if path.is_file()})


def _nonempty(records: list[OutputRecord], name: str) -> list[OutputRecord]:
    if not records or not all(record.weight_files for record in records):
        raise HubconvError(f"The receipt lists no weights for {name}. Convert the source again.")
    return records


def _expected(
    record: OutputRecord, against: object, onto: object, lora: object, access: Access
) -> Model | None:
    """The source as the target saw it, or None if an input was local and is not given."""
    origin = record.source
    location = against or (origin.repo and f"hf://{origin.repo}@{origin.commit}")
    onto = onto or (record.base and record.base.pinned)
    if (
        not location
        or (record.base and not onto)
        or (not lora and not all(each.source.repo for each in record.loras))
    ):
        return None
    lora = lora or [f"{each.source.pinned}:{each.strength:f}" for each in record.loras]
    family = record.options.family if record.options.family in built_in() else None
    selection = Selection.of(source=location, loader=record.loader, family=family, onto=onto, lora=lora)
    source = open_source(selection, access)
    if len(source.loras) == len(record.loras):
        # The strengths are the receipt's, whether or not they were typed again.
        source = replace(
            source,
            loras=tuple(
                (given, each.strength) for (given, _), each in zip(source.loras, record.loras, strict=True)
            ),
        )
    if not source.choice.file and not source.choice.component:
        # A copy of the source may be the very file or folder that was chosen from the original.
        chosen = source.choosing(origin.file, origin.component)
        with suppress(HubconvError):
            source = chosen if chosen.model else source
    return source.planner.model_for(find_target(record.target), record.loader)
