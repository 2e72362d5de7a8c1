"""A GGUF's tensors under the names, and with the values, that transformers saves."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from gguf import Keys

from hubconv_core.dtypes import is_in_blocks
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.loaders.llama_cpp.architecture import Architecture, Head
from hubconv_core.loaders.llama_cpp.changes import misshapen
from hubconv_core.loaders.llama_cpp.model_config import MAX_LAYERS
from hubconv_core.loaders.llama_cpp.name_table import Names, split_name
from hubconv_core.loaders.llama_cpp.restoring.config import is_classifier
from hubconv_core.loaders.llama_cpp.stated import StoredModel
from hubconv_core.loaders.llama_cpp.tensor_names import changes_for, with_changes
from hubconv_core.source.model import Part
from hubconv_core.tables.schemes import BF16
from hubconv_core.tensor import MAX_EXPERTS, Checkpoint, Tensor
from hubconv_core.tensor_views import by_new_name, joined, mapped

# These become settings, or modules of sentence-transformers.
_NO_WEIGHTS_OF_THE_MODEL = ("rope_freqs.", "rope_factors_", "dense_2.", "dense_3.")


def decoded(part: Part) -> Part:
    """Reads each quantized tensor as floats, since a block cannot be transposed or reordered."""
    tensors = dict(part.checkpoint.tensors)
    quantized = [name for name, tensor in tensors.items() if is_in_blocks(tensor.dtype)]
    for name in quantized:
        tensors[name] = replace(mapped(tensors[name], lambda values: values), dtype=BF16.dtype)
    return replace(part, checkpoint=Checkpoint(tensors, {}), was_quantized=bool(quantized))


def restored_tensors(stored: StoredModel, architecture: Architecture) -> dict[str, Tensor]:
    undoing = _Undoing(stored, architecture)
    if missing := [name for name in architecture.required_tensors() if name not in undoing.left]:
        raise HubconvError(f"It lacks {some_of(missing)}.")
    heads = architecture.head_names
    prefix = f"{architecture.body}." if architecture.body else ""
    if is_classifier(stored):
        heads = architecture.classifier_names
        undoing.left.pop("output.weight", None)
    elif architecture.head is Head.NONE:
        prefix = ""
    named = [(prefix + name, tensor) for name, tensor in undoing.named(architecture.body_names())]
    for name, tensor in undoing.named(heads):
        named.append((prefix + name if name.startswith(architecture.head_in_body) else name, tensor))
    if undoing.left:
        raise HubconvError(f"It has {some_of(undoing.left)}, which that model lacks.")
    return by_new_name(named)


class _Undoing:
    def __init__(self, stored: StoredModel, architecture: Architecture) -> None:
        self._changes = architecture.changes()
        self._cuts = architecture.cuts()
        # The tensors that are not restored yet.
        self.left: dict[str, Tensor] = {}
        predicting = range(architecture.layers, min(stored.get(Keys.LLM.BLOCK_COUNT), 2 * MAX_LAYERS))
        passed_over = (*_NO_WEIGHTS_OF_THE_MODEL, *(f"blk.{layer}." for layer in predicting))
        for name, tensor in stored.tensors.items():
            block, role, _ = split_name(name)
            if name.startswith(passed_over):
                continue
            # llama.cpp reads some tensors both fused and apart.
            self.left |= (
                with_changes([tensor], architecture) if block and role in self._cuts else {name: tensor}
            )
        self._block_numbers = [str(layer) for layer in range(architecture.layers)]

    def named(self, names: Names) -> Iterator[tuple[str, Tensor]]:
        """Yields each tensor that the table has a name for."""
        for saved_pattern, pattern in names.items():
            for number in self._block_numbers if "*" in pattern else [""]:
                tensor = self._take(pattern.replace("*", number))
                saved = saved_pattern.replace("*", number, 1) if number else saved_pattern
                if tensor and "*" in saved:
                    yield from _unstacked(saved, tensor).items()
                elif tensor:
                    yield saved, tensor

    def _take(self, name: str) -> Tensor | None:
        block, role, suffix = split_name(name)
        if role in self._cuts:
            wanted = [self._take(block + piece + suffix) for piece in self._cuts[role].shares]
            pieces = [piece for piece in wanted if piece]
            if pieces and len(pieces) < len(wanted):
                raise HubconvError(f"It has {pieces[0].name}, and not the tensor that goes with it.")
            tensor = self._cuts[role].undo(pieces) if pieces else None
        else:
            tensor = self.left.pop(name, None)
        if tensor is None:
            return None
        for change in reversed(changes_for(name, self._changes)):
            tensor = change.undo(tensor)
        return tensor


def _unstacked(pattern: str, stack: Tensor) -> Mapping[str, Tensor]:
    if len(stack.shape) < 2 or not 0 < stack.shape[0] <= MAX_EXPERTS:
        raise misshapen(stack, "a stack")
    size = stack.count // stack.shape[0]
    return {
        pattern.replace("*", str(number)): joined(
            stack.name, stack.shape[1:], [(stack, range(number * size, (number + 1) * size))]
        )
        for number in range(stack.shape[0])
    }
