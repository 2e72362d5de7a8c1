"""How a new output relates to an earlier one: the same bytes, an update of it, or another result."""

from hubconv_core.errors import some_of
from hubconv_core.models.family import built_in
from hubconv_core.phrases import Phrase, Setting
from hubconv_core.receipt.records import FileRecord, GivenFile, OutputRecord
from hubconv_core.tables.option import options_of
from hubconv_core.tables.options import Recipe


def will_be_the_same(old: OutputRecord, planned: OutputRecord) -> bool:
    """Tells whether the plan alone proves that the bytes will be the same.

    For a local model it never does.
    """
    if planned.key is None or old.identity != planned.identity:
        return False
    return old.key == planned.key or (old.inputs is not None and old.inputs == planned.inputs)


def may_be_the_same(old: OutputRecord, planned: OutputRecord) -> bool:
    """Tells whether the bytes could be the same, so that a local model must be converted again to know."""
    if planned.key is not None or old.identity != planned.identity or _contents_differ(old, planned):
        return False
    before = {file.path: file for file in old.files}
    if before.keys() != {file.path for file in planned.files}:
        return False
    compared = [
        file for file in planned.files if not file.estimated and not _will_do(before[file.path], planned)
    ]
    return all(file.bytes == before[file.path].bytes for file in compared)


def has_the_same_bytes(old: OutputRecord, finished: OutputRecord) -> bool:
    hashes = _hashes(finished)
    hashes |= {file.path: file.sha256 for file in old.files if _will_do(file, finished)}
    return old.identity == finished.identity and _hashes(old) == hashes


def lacks_evaluation(old: OutputRecord, planned: OutputRecord) -> bool:
    if planned.evaluation is None:
        return False
    return old.evaluation is None or old.evaluation.text_sha256 != planned.evaluation.text_sha256


def _will_do(old: FileRecord, new: OutputRecord) -> bool:
    return new.earlier_config is not None and old.sha256 == new.earlier_config


def _hashes(record: OutputRecord) -> dict[str, str | None]:
    # An index follows from its shards, and publishing may rewrite it.
    return {file.path: file.sha256 for file in record.files if ".safetensors.index." not in file.path}


def other_result(old: OutputRecord, new: OutputRecord) -> Phrase | None:
    """Describes `old` if `new` is no update of it, as in "fp8 weights of org/model with another --keep".

    An update has the same recipe. Only the source's version, hubconv's or the size of shards may differ.
    """
    described = f"{old.title} weights of {old.source.name}"
    if old.model != new.model:
        others = some_of(source.name for source in old.sources[1:])
        return Phrase("{} with {}", described, others) if others else Phrase("{}", described)
    if old.identity != new.identity:
        return Phrase("{} for {}", described, old.loader)
    old_recipe = _recipe(old)
    new_recipe = _recipe(new)
    if not (old.hints.has_dynamic_inputs or new.hints.has_dynamic_inputs):
        # Earlier versions wrote weights only without being asked, so the option renews their outputs.
        del new_recipe[Setting("weights-only")]
    differences = [option for option in new_recipe if old_recipe[option] != new_recipe[option]]
    # An input on the Hub is known by its name. Local ones often share theirs, as `checkpoint-500`.
    inputs = zip(old.sources[1:], old.contents[1:], new.contents[1:], strict=False)
    differences += [source.name for source, before, now in inputs if before != now and not source.repo]
    if not differences:
        return None
    return Phrase("{}, made with another {}", described, Phrase.joining(" and ", differences))


def is_renewed_by(old: OutputRecord, new: OutputRecord) -> bool:
    """Tells whether both have one model and recipe, so that `new` may update a file that they share."""
    return old.model == new.model and _recipe(old) == _recipe(new)


def _recipe(record: OutputRecord) -> dict[str | Setting, object]:
    """Gives all that makes another result, by what a message calls it."""
    recorded = record.options
    recipe: dict[str | Setting, object] = {
        "LoRA strength": [lora.strength for lora in record.loras],
        "LoRA component": [lora.component for lora in record.loras],
        # A built-in family's rules change with hubconv, which makes an update.
        Setting("family"): recorded.family if recorded.family in built_in() else recorded.family_sha256,
    }
    for option in options_of(Recipe):
        if option.makes_another_result:
            value = getattr(recorded, option.argument)
            recipe[Setting(option.name)] = value.origin if isinstance(value, GivenFile) else value
    return recipe


def is_of_another_version(sibling: OutputRecord, new: OutputRecord) -> bool:
    """Tells whether two outputs of one model were made from different weights, settings or tokenizers."""
    if sibling.model != new.model:
        return False
    if sibling.is_of_first_release or new.is_of_first_release:
        # The receipts of hubconv 0.1.0 have only commits to go by.
        return [source.commit for source in sibling.sources] != [source.commit for source in new.sources]
    if sibling.loader == new.loader and _hashes_differ(sibling.model_keys, new.model_keys):
        return True
    return _contents_differ(sibling, new) or _copies_differ(sibling, new)


def _contents_differ(old: OutputRecord, new: OutputRecord) -> bool:
    return any(map(_hashes_differ, old.contents, new.contents))


def _copies_differ(sibling: OutputRecord, new: OutputRecord) -> bool:
    """Tells whether two variants, each in a folder of its own, have different tokenizers or templates."""

    def copies(record: OutputRecord) -> dict[str, str | None]:
        own = {path.removeprefix(f"{record.folder}/"): sha256 for path, sha256 in _hashes(record).items()}
        return {path: sha256 for path, sha256 in own.items() if "token" in path or "template" in path}

    theirs = copies(sibling)
    ours = copies(new)
    return any(_hashes_differ(theirs[path], ours[path]) for path in theirs.keys() & ours.keys())


def _hashes_differ(left: str | None, right: str | None) -> bool:
    return left is not None and right is not None and left != right


def metadata_notes(old: OutputRecord, planned: OutputRecord) -> list[str]:
    """Reports what calls for no conversion and must not go unnoticed, such as a new licence."""
    notes = []
    if old.is_of_first_release and planned.hints.sampling:
        notes.append(
            "An earlier hubconv wrote this without the author's sampling settings. --overwrite adds them."
        )
    for before, now in zip(old.sources, planned.sources, strict=False):
        if any(before.card.get(key) != now.card.get(key) for key in ("license", "license_name")):
            notes.append(
                f"The licence on the card of {now.name} has changed since this was converted. "
                "--overwrite carries the new one over."
            )
    return notes
