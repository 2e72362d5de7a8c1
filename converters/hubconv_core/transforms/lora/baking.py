"""Makes the changes of one adapter's layers to the parts of a model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import Run
from hubconv_core.transforms.lora.layer import Layer
from hubconv_core.transforms.lora.methods import changed_bias, changed_weight, is_plain
from hubconv_core.transforms.lora.settings import MERGE_IT_YOURSELF
from hubconv_core.transforms.lora.slots import is_whole_weight, run_of_rows, widened, with_new_rows
from hubconv_core.transforms.lora.sums import Term, terms_of, with_terms

_DIFFERENCES = ("diff", "diff_b")
# A part, and the name of one of its tensors.
_Place = tuple[Part, str]


def bake(parts: Sequence[Part], layers: Sequence[Layer]) -> list[Part]:
    """Gives the parts with each layer's change made. A part that nothing changes stays the same object."""
    layers = [_with_room(layer) for layer in layers]
    changed = _changed_by_methods([layer for layer in layers if not is_plain(layer.adapter, layer.change)])
    terms: dict[_Place, list[Term]] = defaultdict(list)
    for layer in layers:
        roles = ("up", "up_bias", *_DIFFERENCES) if is_plain(layer.adapter, layer.change) else _DIFFERENCES
        for tensor, term in terms_of(layer, roles):
            place = term.slot.part, tensor.name
            if changed.setdefault(place, tensor).shape != tensor.shape:
                raise _changed_twice(layer, tensor)
            terms[place].append(term)
    by_part: dict[Part, dict[str, Tensor]] = defaultdict(dict)
    for (part, name), tensor in changed.items():
        by_part[part][name] = with_terms(tensor, terms[part, name]) if (part, name) in terms else tensor
    return [
        part.with_tensors({**part.checkpoint.tensors, **by_part[part]}) if part in by_part else part
        for part in parts
    ]


def _changed_by_methods(layers: Sequence[Layer]) -> dict[_Place, Tensor]:
    """Changes each layer as its trainer saw it, and puts the rows back where the model has them."""
    changed: dict[_Place, Tensor] = {}
    new_rows: dict[_Place, list[tuple[range, Run]]] = defaultdict(list)
    for layer in layers:
        result = changed_weight(layer)
        for slot in layer.slots:
            place = slot.part, slot.weight.name
            new_rows[place].append((slot.weight_rows, run_of_rows(result, slot.lora_rows)))
            weight = with_new_rows(slot.weight, new_rows[place])
            if weight is None:
                raise _changed_twice(layer, slot.weight)
            changed[place] = weight
        if bias := changed_bias(layer):
            changed[layer.slots[0].part, bias.name] = bias
    return changed


def _with_room(layer: Layer) -> Layer:
    """Widens the input layer for a control LoRA, which feeds it further channels."""
    if "reshape_weight" not in layer.change.tensors:
        return layer
    slot = layer.slots[0]
    weight = slot.weight
    if not is_whole_weight(layer.slots) or len(weight.shape) < 2:
        raise layer.misfit()
    down = layer.change.tensors["down"]
    kernel = weight.count // weight.shape[0] // weight.shape[1]
    inputs = down.count // down.shape[0] // kernel
    if inputs <= weight.shape[1]:
        return layer
    if slot.part.match.has_diffusers_names or slot.part.is_transformers:
        raise HubconvError(
            f"{layer.adapter.name} widens {weight.name}, so the model would no longer fit its config.",
            Phrase("Convert it --for=comfyui."),
        )
    return replace(layer, slots=[replace(slot, weight=widened(weight, inputs))])


def _changed_twice(layer: Layer, weight: Tensor) -> HubconvError:
    return HubconvError(
        f"{layer.adapter.name} changes {weight.name} under two names, one of them {layer.change.module}.",
        MERGE_IT_YOURSELF,
    )
