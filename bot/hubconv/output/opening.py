"""Opens an earlier output by its receipt, on disk or on the Hub."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hubconv.job.access import Access
from hubconv.job.opening import open_alone
from hubconv.job.request import Selection
from hubconv.job.results import OnProgress, reporter
from hubconv_core.blob import LocalBlob
from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase
from hubconv_core.receipt.records import RECEIPT_NAME, OutputRecord, read_receipt
from hubconv_core.source.tree import Tree
from hubconv_core.verifier.checker import Verifier


@dataclass(frozen=True)
class Earlier:
    """An output that is where a job's would go."""

    record: OutputRecord
    # The folder or `hf://` address that its files' paths start from.
    place: str


def receipt_beside(file: Path) -> Path:
    return file.with_name(f"{file.stem}.{RECEIPT_NAME}")


def check_intact(
    tree: Tree, records: Sequence[OutputRecord], access: Access, progress: OnProgress | None
) -> None:
    verifier = Verifier(tree, reporter("verifying", progress, access.cancel))
    verifier.check_files(records)
    if verifier.problems:
        raise HubconvError(
            f"The output differs from its receipt: {min(verifier.problems)}",
            Phrase("Convert it again, with --overwrite."),
        )


def open_output(output: str, access: Access) -> tuple[Tree, list[OutputRecord]]:
    path = Path(output).expanduser()
    if path.is_file():
        return _open_file(path.absolute())
    source = open_alone(Selection.of(source=output), access)
    prefix = f"{source.choice.component}/" if source.choice.component else ""
    files = {
        name.removeprefix(prefix): blob for name, blob in source.tree.files.items() if name.startswith(prefix)
    }
    if RECEIPT_NAME not in files:
        nested = [name.rpartition("/")[0] for name in files if name.endswith(f"/{RECEIPT_NAME}")]
        remedy = f"Give one of its folders: {', '.join(nested)}" if nested else "Give an output of hubconv"
        raise HubconvError(f"{source.record.name} has no receipt ({RECEIPT_NAME}).", f"{remedy}.")
    return Tree(files), _nonempty(read_receipt(files[RECEIPT_NAME]).outputs, source.record.name)


def _open_file(path: Path) -> tuple[Tree, list[OutputRecord]]:
    for receipt in (receipt_beside(path), *(folder / RECEIPT_NAME for folder in path.parents[:3])):
        if receipt.is_file():
            name = path.relative_to(receipt.parent).as_posix()
            outputs = read_receipt(LocalBlob(receipt.name, receipt)).outputs
            outputs = _nonempty([o for o in outputs if any(file.path == name for file in o.files)], name)
            return files_of(outputs, receipt.parent), outputs
    raise HubconvError(
        f"{path.name} has no receipt ({receipt_beside(path).name}).", "Give an output of hubconv."
    )


def files_of(records: Sequence[OutputRecord], root: Path) -> Tree:
    paths = {file.path: root / file.path for record in records for file in record.files}
    return Tree({name: LocalBlob(name, path) for name, path in paths.items() if path.is_file()})


def _nonempty(records: list[OutputRecord], name: str) -> list[OutputRecord]:
    if not records or not all(record.weight_files for record in records):
        raise HubconvError(f"The receipt lists no weights for {name}.", "Convert the source again.")
    return records
