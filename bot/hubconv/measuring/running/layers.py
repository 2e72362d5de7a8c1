"""A model of transformers with no weights, cut into layers that each load theirs when their turn comes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hubconv.blueprints.exact import without_weights
from hubconv.blueprints.limits import in_proportion_to
from hubconv.measuring.running.disk_matrix import DiskMatrix, scratch_for
from hubconv.measuring.running.freed_memory import Trimmer
from hubconv.measuring.running.saved_weights import SavedWeights
from hubconv.measuring.subject import CannotRun
from hubconv_core.engine.reading import Watch
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.units import format_size

# Buffers are made from the config alone, which may be a stranger's.
_MAX_BUFFER_BYTES = 2_000_000_000
FLOAT_BYTES = 4
_USUAL_CONTEXT = 2048


@dataclass(eq=False)
class Layer:
    """A block, or a module outside the blocks such as the embedding, the last norm or the head."""

    name: str
    module: nn.Module
    is_block: bool
    # Set if its weight stays on disk.
    table: Tensor | None = None

    @cached_property
    def slots(self) -> dict[str, torch.Tensor]:
        """Gives its parameters and saved buffers, under their names in the model."""
        state: dict[str, torch.Tensor] = self.module.state_dict(prefix=f"{self.name}.", keep_vars=True)
        if self.table:
            del state[f"{self.name}.weight"]
        return state

    @cached_property
    def memory(self) -> int:
        return FLOAT_BYTES * sum(slot.numel() for slot in self.slots.values())


@dataclass(frozen=True)
class Call:
    """What the model asks of one layer for one chunk."""

    layer: Layer
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class LayeredModel:
    """Holds one layer's weights at a time. It computes in float32."""

    def __init__(self, part: Part, device: torch.device, scratch: Path, watch: Watch) -> None:
        self.label = part.weights.label
        self.device = device
        self.scratch = scratch
        self._watch = watch
        self._trimmer = Trimmer()
        self._loaded: Layer | None = None
        self._matrices: dict[Tensor, DiskMatrix] = {}
        with self._in_transformers("build"), in_proportion_to(part.checkpoint.tensors):
            self.model = without_weights(part.config, dtype=torch.float32, experts_implementation="eager")
            self.model.eval()
            self.weights = SavedWeights(self.model, part.checkpoint.tensors)
            _make_buffers(self.model, device)
            in_decoder = set(self.model.get_decoder().modules())
        self._make_placeholders()
        self.layers = list(_layers_in(self.model, ""))
        # Those of the language model, and not of a vision tower.
        self.blocks = [layer for layer in self.layers if layer.is_block and layer.module in in_decoder]
        self.head = self._find_head()
        for layer in self.layers:
            self._keep_on_disk(layer)

    @property
    def width(self) -> int:
        return int(self.head.module.in_features)

    @property
    def context(self) -> int:
        stated = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        return stated if isinstance(stated, int) and stated > 2 else _USUAL_CONTEXT

    def work_of(self, layer: Layer) -> int:
        """Gives a number in proportion to the time that the layer takes."""
        if layer is self.head:
            return FLOAT_BYTES * int(layer.module.weight.numel())
        return layer.memory if layer.is_block else 0

    @property
    def block_work(self) -> int:
        return sum(map(self.work_of, self.blocks))

    @property
    def scratch_for_tables(self) -> int:
        return sum(map(scratch_for, {layer.table for layer in self.layers if layer.table}))

    def load_the_rest(self) -> None:
        """Loads the few weights that belong to no layer, and that the model uses between them."""
        in_layers = tuple(f"{layer.name}." for layer in self.layers)
        state = self.model.state_dict(keep_vars=True)
        names = [name for name in state if not name.startswith(in_layers) and name in self.weights.origins]
        self._fill({name: state[name] for name in names})

    def load(self, layer: Layer) -> None:
        if layer is self._loaded:
            return
        self.unload()
        self._fill(layer.slots)
        self._loaded = layer

    def unload(self) -> None:
        if self._loaded:
            for parameter in self._loaded.module.parameters():
                parameter.data = self._placeholder(parameter)
        self._loaded = None

    def run_whole(self, tokens: torch.Tensor) -> torch.Tensor:
        """Gives the logits from the model's own `forward`. The caller sees to loading each layer."""
        with self._in_transformers("run"):
            return self.model(input_ids=tokens, use_cache=False, return_dict=True).logits

    def compute(self, call: Call) -> Any:
        """Runs any layer but the head with transformers' code."""
        layer = call.layer
        self.load(layer)
        self._trimmer.count(self.work_of(layer))
        lookup = _LookingUpOnDisk(self.matrix_of(layer)) if layer.table else nullcontext()
        with self._in_transformers("run"), lookup:
            return type(layer.module).forward(layer.module, *call.args, **call.kwargs)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Runs the head, a slice of the vocabulary at a time."""
        self.load(self.head)
        self._trimmer.count(self.work_of(self.head))
        matrix = self.matrix_of(self.head)
        logits = hidden.new_empty((*hidden.shape[:-1], matrix.rows))
        for rows, weights in matrix.slices():
            logits[..., rows] = hidden @ weights.T
        bias = self.head.module.bias
        return logits if bias is None else logits.add_(bias)

    def matrix_of(self, layer: Layer) -> DiskMatrix:
        assert layer.table is not None
        if layer.table not in self._matrices:
            self._matrices[layer.table] = DiskMatrix(layer.table, self.scratch, self._watch, self.device)
        return self._matrices[layer.table]

    @contextmanager
    def _in_transformers(self, action: str) -> Iterator[None]:
        try:
            yield
        except (HubconvError, OSError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            # A stranger's config can make a model's code fail in any way.
            raise CannotRun.because(f"transformers cannot {action} {self.label}", error) from error

    def _fill(self, slots: Mapping[str, torch.Tensor]) -> None:
        absent = [name for name in slots if name not in self.weights.origins]
        # A buffer that was not saved keeps the value that the model made it with.
        if missing := [name for name in absent if isinstance(slots[name], nn.Parameter)]:
            raise CannotRun(f"{self.label} has nothing for {some_of(missing)}.", "Check that it is whole.")
        for name, values in self.weights.read([name for name in slots if name not in absent], self._watch):
            if values.shape != slots[name].shape:
                raise HubconvError(
                    f"{name} is {list(values.shape)}, where config.json implies {list(slots[name].shape)}.",
                    "Check that the config belongs to these weights.",
                )
            slots[name].data = values.to(self.device, slots[name].dtype).contiguous()

    def _make_placeholders(self) -> None:
        """Takes the parameters off the meta device, since models ask them where to put their inputs."""
        for module in self.model.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, nn.Parameter(self._placeholder(parameter), requires_grad=False))

    def _placeholder(self, parameter: torch.Tensor) -> torch.Tensor:
        """Gives a tensor that takes no memory. Any use of it shows in the result, which is then refused."""
        value = torch.nan if parameter.is_floating_point() else 0
        return torch.full((), value, dtype=parameter.dtype, device=self.device).expand(parameter.shape)

    def _find_head(self) -> Layer:
        module = self.model.get_output_embeddings()
        head = next((layer for layer in self.layers if layer.module is module), None)
        origin = self.weights.origins.get(f"{head.name}.weight") if head else None
        if head is None or type(module) is not nn.Linear or origin is None or origin.converter:
            raise CannotRun(f"{self.label} has no plain head that predicts tokens.")
        if not self.blocks:
            raise CannotRun(f"{self.label} has no list of layers to run one at a time.")
        return head

    def _keep_on_disk(self, layer: Layer) -> None:
        origin = self.weights.origins.get(f"{layer.name}.weight")
        is_table = layer is self.head or isinstance(layer.module, nn.Embedding)
        if is_table and origin and not origin.converter:
            layer.table = origin.tensors[0]


def _layers_in(module: nn.Module, prefix: str) -> Iterator[Layer]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            for number, block in child.named_children():
                yield Layer(f"{prefix}{name}.{number}", block, is_block=True)
        elif any(True for _ in child.children()):
            yield from _layers_in(child, f"{prefix}{name}.")
        elif any(True for _ in child.parameters()):
            yield Layer(prefix + name, child, is_block=False)


def _make_buffers(model: Any, device: torch.device) -> None:
    """Computes the buffers, such as rope's frequencies, as `from_pretrained` does."""
    size = sum(buffer.nbytes for buffer in model.buffers())
    if size > _MAX_BUFFER_BYTES:
        raise HubconvError(f"The config asks for {format_size(size)} of buffers.", "Check config.json.")
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device=device))
        module._is_hf_initialized = False
    # The parameters are still on the meta device, where this costs nothing.
    model.initialize_weights()


class _LookingUpOnDisk(TorchFunctionMode):
    """Lets an embedding's own code run, with any scale or offset that it adds."""

    def __init__(self, matrix: DiskMatrix) -> None:
        super().__init__()
        self._matrix = matrix

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not nn.functional.embedding:
            return function(*args, **(kwargs or {}))
        return self._matrix.look_up(args[0])
