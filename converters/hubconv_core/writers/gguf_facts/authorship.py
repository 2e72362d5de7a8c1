"""The `general.*` keys that come from the source's card and name. gguf-py's own rules derive them."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from gguf import GGUFWriter, Metadata, size_label

from hubconv_core.formats import gguf
from hubconv_core.source.model import Model
from hubconv_core.tables.format_tags import describes_the_model
from hubconv_core.tensor import Spec

_AUTHORSHIP = re.compile(
    r"general\.(version|finetune|basename|size_label|tags|languages|(license|base_model|dataset)(\..*)?)"
)
# Trainers put the local path of a base model or a data set on the card, and that must not be published.
_REPO_OR_URL = re.compile(r"\w[\w.-]*(/[\w.-]+)?|https?://\S+", re.ASCII)


def is_authorship_key(key: str) -> bool:
    return bool(_AUTHORSHIP.fullmatch(key))


def authorship_fields(model: Model, tensors: Iterable[Spec]) -> dict[str, bytes]:
    specs = list(tensors)
    parameters = sum(spec.count for spec in specs)
    name = model.short_name + model.suffix
    metadata = Metadata.apply_metadata_heuristic(
        Metadata(name=name), _card(model.card), None, Path(name), parameters
    )
    metadata.size_label = metadata.size_label or _counted_size(specs)
    # The library gives the keys only to a writer.
    writer = GGUFWriter(None, "")
    metadata.set_gguf_meta_model(writer)
    values = {key: each.value for key, each in writer.kv_data[0].items() if is_authorship_key(key)}
    return gguf.fields_of(values)


def _card(fields: Mapping[str, str | list[str]]) -> dict[str, object]:
    """Gives each field the type that gguf-py expects, whichever of the two a stranger wrote."""

    def listed(key: str) -> list[str]:
        value = fields.get(key, [])
        return [value] if isinstance(value, str) else value

    card = {
        **{key: ",".join(listed(key)) for key in ("license", "license_name", "license_link")},
        **{key: list(filter(_REPO_OR_URL.fullmatch, listed(key))) for key in ("base_model", "datasets")},
        "language": listed("language"),
        "tags": list(dict.fromkeys(filter(describes_the_model, [*listed("tags"), *listed("pipeline_tag")]))),
    }
    return {key: value for key, value in card.items() if value}


def _counted_size(specs: list[Spec]) -> str:
    """Labels the size as `8B`, or with experts as `8x7B`, where 7B counts one expert in each layer."""
    stacks = [spec for spec in specs if "_exps." in spec.name and len(spec.shape) > 1 and spec.count]
    total = sum(spec.count for spec in specs)
    shared = total - sum(spec.count for spec in stacks)
    one_expert = sum(math.prod(spec.shape[1:]) for spec in stacks)
    return size_label(total, shared, one_expert, stacks[0].shape[0] if stacks else 0)
