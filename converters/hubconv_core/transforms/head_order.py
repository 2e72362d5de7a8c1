"""Turns fused q, k and v from the order of their heads into the stacked order that ComfyUI reads.

The two orders have the same names and shapes, so only the files around the weights tell them apart. The
orders are those of scripts/convert_minimax_h3_to_diffusers.py in diffusers 0.43.
"""

from dataclasses import replace

from hubconv_core.errors import HubconvError
from hubconv_core.globs import Globs
from hubconv_core.source.model import Part
from hubconv_core.source.weight_sets import STANDARD_STEMS
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import joined

# A config.json may state the order, in the words of diffusers' `from_single_file`.
_ORDER_SETTING = "qkv_layout"
_STACKED = "stacked"
_INTERLEAVED = "interleaved"
_PIECES = 3
_MAX_HEADS = 1024


def has_interleaved_heads(part: Part) -> bool:
    """Tells whether the part has its authors' order. Refuses one that could have either."""
    rule = part.family.interleaved_heads
    if rule is None or not _fused_weights(part):
        return False
    if _ORDER_SETTING in part.config:
        if part.config[_ORDER_SETTING] not in (_STACKED, _INTERLEAVED):
            raise _unknown_order(part)
        return bool(part.config[_ORDER_SETTING] == _INTERLEAVED)
    if any(part.match.prefix + name in part.checkpoint.tensors for name in rule.stacked_if_present):
        return False
    if part.config.get("_class_name") == rule.config_class:
        return True
    # Every published single file is stacked. Shards without their config could come from anywhere.
    is_sharded = part.weights.index or len(part.weights.files) > 1
    if is_sharded and _fused_weights(part, as_stored=True):
        raise _unknown_order(part)
    return False


def with_stacked_heads(part: Part) -> Part:
    """Gives the part with all rows of q before those of k and v. A second call changes nothing."""
    if not has_interleaved_heads(part):
        return part
    stacked = {weight.name: _stacked(part, weight) for weight in _fused_weights(part)}
    part = part.with_tensors({**part.checkpoint.tensors, **stacked})
    return replace(part, config={**part.config, _ORDER_SETTING: _STACKED})


def _fused_weights(part: Part, *, as_stored: bool = False) -> list[Tensor]:
    rule = part.family.interleaved_heads
    fused = Globs(rule.tensors if rule else ())
    checkpoint = part.weights.checkpoint if as_stored else part.checkpoint
    return [tensor for name, tensor in checkpoint.tensors.items() if fused.match(name)]


def _stacked(part: Part, weight: Tensor) -> Tensor:
    assert part.family.interleaved_heads is not None
    attention = weight.name.rsplit(".", 2)[0]
    norm_name = f"{attention}.{part.family.interleaved_heads.head_norm}"
    norm = part.checkpoint.tensors.get(norm_name)
    rows = weight.shape[0] if weight.shape else 0
    heads = rows // (_PIECES * norm.count) if norm and norm.count else 0
    if not norm or not 0 < heads <= _MAX_HEADS or heads * _PIECES * norm.count != rows:
        raise HubconvError(
            f"{weight.name} {list(weight.shape)} does not divide into heads of the size of {norm_name}.",
            "Check that the source is whole.",
        )
    size = weight.count // (heads * _PIECES)
    starts = [(head * _PIECES + piece) * size for piece in range(_PIECES) for head in range(heads)]
    return joined(weight.name, weight.shape, [(weight, range(start, start + size)) for start in starts])


def _unknown_order(part: Part) -> HubconvError:
    return HubconvError(
        f"{part.weights.label} does not tell the order of its q, k and v. {part.family.title}'s own shards "
        "interleave them by head and ComfyUI's files stack them, under the same names and shapes.",
        f"Name the shards {STANDARD_STEMS[0]}-*.safetensors, and put the original config.json beside them.",
        f'Or write a config.json whose "{_ORDER_SETTING}" is "{_INTERLEAVED}" or "{_STACKED}".',
    )
