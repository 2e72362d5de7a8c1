"""Importance matrices: llama-imatrix's, made-up ones, and what transformers says they should hold."""

import gguf
import numpy as np
import torch

from hubconv.job.access import Access
from hubconv.job.opening import open_source
from hubconv.job.request import Request
from hubconv_core.blob import LocalBlob
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.targets import TARGETS
from hubconv_core.transforms.experts import split_experts
from hubconv_core.writers.importance import Importances
from hubconv_core.writers.layout import Layout
from hubconv_core.writers.order import Order
from tests.support.files import write
from tests.support.llama_cpp import PROSE, run, tokenize

TOKENS = 64


def run_imatrix(model_file, path, form="gguf"):
    """Measures one chunk, and gives its tokens."""
    text = PROSE.read_text()[:600]
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", TOKENS, "-b", TOKENS, "--chunks", 1)
    output = ("-o", path, "--output-format", form, "--process-output", "--no-ppl")
    run("llama-imatrix", "-m", model_file, "-f", write("text.txt", text), *exact, *output)
    return tokenize(model_file, text)[:TOKENS]


def write_imatrix(path, entries):
    """Takes the sums of each entry, such as `blk.0.attn_q`, with a row for each expert."""
    writer = gguf.GGUFWriter(path, "imatrix")
    # llama-quantize reads no file without these.
    writer.add_array("imatrix.datasets", ["made up"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, sums in entries.items():
        sums = np.array(sums, np.float32, ndmin=2)
        writer.add_tensor(f"{name}.weight.in_sum2", sums)
        writer.add_tensor(f"{name}.weight.counts", sums.any(axis=1, keepdims=True).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def uneven(*shape, seed=0):
    """Sums in which a few columns count for most, as in a trained model."""
    return np.random.default_rng(seed).lognormal(0, 3, shape).astype(np.float32)


class InputSums(torch.overrides.TorchFunctionMode):
    """Adds up the squared inputs of each matrix of a model. It knows a matrix by its values, not its name."""

    def __init__(self, model, tokens):
        super().__init__()
        self._by_row = {}
        model.set_experts_implementation("eager")
        with self, torch.no_grad():
            model(input_ids=torch.tensor([tokens]), use_cache=False)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            self._add(args[0], args[1])
        elif function in (torch.Tensor.matmul, torch.Tensor.__matmul__) and args[1].ndim == 2:
            self._add(args[0], args[1].T)
        return function(*args, **(kwargs or {}))

    def _add(self, inputs, weight):
        sums = inputs.reshape(-1, inputs.shape[-1]).square().sum(0).numpy()
        for row in weight.detach().numpy():
            self._by_row[row.tobytes()] = self._by_row.get(row.tobytes(), 0) + sums

    def of(self, matrix):
        return self._by_row.get(matrix[-1].tobytes())


def importances_of(folder, imatrix):
    """Gives hubconv's lookup for a source, and the source's tensors with any fused experts split."""
    model = open_source(Request(source=str(folder), to=("fp8",)), Access()).model
    [part] = model.primary_parts
    recipe = Recipe(imatrix=LocalBlob(imatrix.name, imatrix))
    importances = Importances(Order(model, TARGETS["fp8"], "transformers", Layout(), recipe), part)
    tensors = {}
    for tensor in part.checkpoint.tensors.values():
        pieces = part.expert_names and split_experts(
            tensor, part.expert_names, is_transposed=part.has_transposed_experts
        )
        tensors |= {piece.name: piece for piece in pieces or [tensor]}
    return importances, tensors


def distance(found, expected):
    """Compares the shares of the columns, since only ratios count."""
    return np.linalg.norm(found / found.sum() - expected / expected.sum()) / np.linalg.norm(
        expected / expected.sum()
    )
