"""Texts to measure on, and the statistics of a whole model that is run in one piece."""

from collections import defaultdict

import gguf
import numpy as np
import torch

import hubconv
from tests.support.files import write
from tests.support.llama_cpp import PROSE

CHUNK = 64
# With this context, a chunk is short.
SHORT_CONTEXT = {"max_position_embeddings": CHUNK}


def short_text(characters=900):
    return write("text.txt", PROSE.read_text()[:characters])


def measured(source="source", text=None, output="imatrix.gguf", **options):
    return hubconv.imatrix(source, text=text or short_text(), output=output, **options)


def stages_of(*arguments, **options):
    """Converts, and gives the stages that reported progress, and the outputs."""
    stages = {}
    result = hubconv.convert(*arguments, **options, progress=lambda state: stages.setdefault(state.stage))
    return list(stages), result.outputs


def arrays_in(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def sums_in(path, suffix):
    """Gives the arrays with that ending, each with a row for every expert."""
    named = arrays_in(path).items()
    return {name.removesuffix(suffix): np.atleast_2d(each) for name, each in named if name.endswith(suffix)}


def chunks_of(tokens, length=CHUNK):
    return torch.tensor(tokens[: len(tokens) // length * length]).reshape(-1, length)


class WholeModel(torch.overrides.TorchFunctionMode):
    """Runs a loaded model with plain autograd. It knows each row of a weight by its values, not by a name."""

    def __init__(self, model, chunks):
        super().__init__()
        self.inputs = defaultdict(float)
        self.gradients = defaultdict(float)
        model.set_experts_implementation("eager")
        generator = torch.Generator().manual_seed(0)
        for tokens in chunks:
            with self:
                logits = model(input_ids=tokens[None], use_cache=False).logits[0]
            totals = logits.detach().softmax(-1).cumsum(-1)
            drawn = torch.searchsorted(
                totals, torch.rand(len(tokens), 1, generator=generator) * totals[:, -1:]
            )
            torch.nn.functional.cross_entropy(logits, drawn[:, 0], reduction="sum").backward()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.nn.functional.linear:
            self._watch(args[0], args[1], result)
        elif function is torch.addmm:
            self._watch(args[1], args[2].T, result)
        elif function in (torch.Tensor.matmul, torch.Tensor.__matmul__) and args[1].ndim == 2:
            self._watch(args[0], args[1].T, result)
        return result

    def _watch(self, inputs, weight, outputs):
        def sums(values):
            return values.detach().reshape(-1, values.shape[-1]).square().sum(0).numpy()

        def add(gradient):
            for row, total in zip(rows, sums(gradient), strict=True):
                self.gradients[row] += total

        rows = [row.tobytes() for row in weight.detach().numpy()]
        own = sums(inputs)
        for row in rows:
            self.inputs[row] += own
        outputs.register_hook(add)
