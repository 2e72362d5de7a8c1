"""`hubconv.verify`: finds an output's receipt and source, and has the core check one against the other."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from hubconv.job.access import Access
from hubconv.job.failures import explaining_os_errors
from hubconv.job.opening import open_source
from hubconv.job.request import Selection
from hubconv.job.results import OnProgress, Verification, reporter
from hubconv.output.opening import open_output
from hubconv_core.errors import HubconvError
from hubconv_core.formats.headers import read_header
from hubconv_core.loaders.base import loader_named
from hubconv_core.models.family import built_in, from_rules
from hubconv_core.receipt.first_release import excluded_by, kept_the_sources_names
from hubconv_core.receipt.records import FileRecord, OutputRecord
from hubconv_core.source.mlx_signs import is_saved_by_mlx
from hubconv_core.source.model import Model
from hubconv_core.source.tree import Tree
from hubconv_core.tables.containers import Container
from hubconv_core.tables.loaders import LOADER_OF_ANY_TENSORS, LOADERS
from hubconv_core.tables.targets import PLAIN_COPY, TARGETS
from hubconv_core.transforms.lora.adapter import Usage
from hubconv_core.verifier.checker import Verifier

MAX_PROBLEMS = 100
_NEEDS_FAMILY = "the output was made with a family file. Give it with --family."


@dataclass(frozen=True)
class _Given:
    """The inputs that the caller named, in place of the receipt's."""

    against: object
    onto: object
    lora: object
    family: object


def verify(
    output: str | os.PathLike[str],
    against: str | os.PathLike[str] | None = None,
    *,
    onto: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    family: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    progress: OnProgress | None = None,
    cancel: threading.Event | None = None,
) -> Verification:
    """Checks an output's hashes, and its tensors, configs and GGUF keys against the source.

    The source is `against`, or else the Hub commit in the receipt, and likewise for `onto` and `lora`.
    `family` is for a receipt that names a family file and holds no copy of it. Damage is reported in the
    result. `HubconvError` means that the check could not be made.
    """
    access = Access(token, cancel)
    watch = reporter("verifying", progress, cancel)
    with explaining_os_errors():
        tree, records = open_output(os.fspath(output), access)
        records = _without_repeats([_with_true_loader(record, tree) for record in records])
        given = _Given(against, onto, lora, family)
        gaps = [_what_is_missing(record, given) for record in records]
        sources = [
            None if gap else _expected(record, given, access)
            for record, gap in zip(records, gaps, strict=True)
        ]
        verifier = Verifier(tree, watch)
        verifier.check_files(records, tensors_follow=True)
        for record, source in zip(records, sources, strict=True):
            knows_family = _knows_family(record, given)
            verifier.check_weights(record, source, knows_family=knows_family)
            if source and not knows_family:
                gaps.append(f"The quantization_config was not compared: {_NEEDS_FAMILY}")
    watch(verifier.total, verifier.total)
    return Verification(
        ok=not verifier.problems,
        problems=sorted(verifier.problems)[:MAX_PROBLEMS],
        files=verifier.files,
        tensors=verifier.tensors,
        compared=all(sources),
        not_compared=list(dict.fromkeys(filter(None, [*gaps, *verifier.not_compared]))),
    )


def _without_repeats(records: Sequence[OutputRecord]) -> list[OutputRecord]:
    """Leaves a companion that several outputs share, such as an `mmproj`, to the first of them."""
    seen: set[FileRecord] = set()
    result = []
    for record in records:
        repeats = seen.intersection(record.weight_files).difference(record.main_files)
        seen.update(record.weight_files)
        files = [file for file in record.files if file not in repeats]
        result.append(record.model_copy(update={"files": files}))
    return result


def _with_true_loader(record: OutputRecord, tree: Tree) -> OutputRecord:
    """Corrects hubconv 0.1.0, whose receipts name transformers for a copy of an MLX repo."""
    if TARGETS[record.target] is not PLAIN_COPY or LOADERS[record.loader].own_format:
        return record
    blobs = [tree.files[file.path] for file in record.weight_files if file.path in tree.files]
    # A damaged file is reported by the checks.
    with suppress(HubconvError):
        if blobs and is_saved_by_mlx(read_header(blobs[0], Container.SAFETENSORS, neighbours={})):
            return record.model_copy(update={"loader": LOADER_OF_ANY_TENSORS})
    return record


def _knows_family(record: OutputRecord, given: _Given) -> bool:
    options = record.options
    return bool(not options.family or options.family in built_in() or options.family_rules or given.family)


def _what_is_missing(record: OutputRecord, given: _Given) -> str | None:
    """Says why this output cannot be compared with its source, if it cannot."""
    options = []
    if not (given.against or record.source.repo):
        options.append("--against")
    if record.base and not (given.onto or record.base.repo):
        options.append("--onto")
    if not (given.lora or all(lora.source.repo for lora in record.loras)):
        options.append("--lora")
    unchecked = "Values, configs and GGUF keys were not compared with the source"
    if options:
        return f"{unchecked}: an input was local. Give it with {' and '.join(options)}."
    is_gguf = TARGETS[record.target].container is Container.GGUF
    family_gives_names = is_gguf or loader_named(record.loader).renames_by_family
    if family_gives_names and not _knows_family(record, given):
        return f"{unchecked}: {_NEEDS_FAMILY}"
    return None


def _built_in_family(record: OutputRecord) -> str | None:
    """Names the family whose rules the output was made by, unless recognition finds that."""
    is_gguf = TARGETS[record.target].container is Container.GGUF
    if is_gguf and loader_named(record.loader).keeps_source_layout and kept_the_sources_names(record):
        # This family renames nothing.
        return "generic"
    return record.options.family if record.options.family in built_in() else None


def _expected(record: OutputRecord, given: _Given, access: Access) -> Model:
    """Gives the source after the same transforms that the output went through."""
    origin = record.source
    options = record.options
    selection = Selection.of(
        source=given.against or f"hf://{origin.repo}@{origin.commit}",
        loader=record.loader,
        family=given.family or _built_in_family(record),
        onto=given.onto or (record.base and record.base.pinned),
        lora=given.lora or [each.pinned for each in record.loras],
        skip_unmatched=record.skip_unmatched,
    )
    source = open_source(selection, access)
    if options.family_rules and not given.family:
        source = replace(source, choice=replace(source.choice, family=from_rules(options.family_rules)))
    if len(source.loras) == len(record.loras):
        # Strengths and components are the receipt's, whether or not they were typed again.
        usages = [Usage(each.strength, each.component, was_accepted=True) for each in record.loras]
        loras = [lora for lora, _ in source.loras]
        source = replace(source, loras=tuple(zip(loras, usages, strict=True)))
    if not source.choice.component and (origin.component or not source.choice.file):
        # A copy of the source may be the very file or folder that was chosen from the original.
        chosen = source.choosing(source.choice.file or origin.file, origin.component)
        with suppress(HubconvError):
            source = chosen if chosen.model else source
    return source.planner.model_for(TARGETS[record.target], record.loader, exclude=excluded_by(record))
