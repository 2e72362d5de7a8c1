"""Runs a text forward and backward through a model, and gathers the statistics of its weights.

The loss is the cross-entropy against tokens that are drawn from the model's own prediction. Its squared
gradients then estimate the Fisher information, which is the curvature of KL.
"""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from hubconv.measuring.running.layers import Call, LayeredModel
from hubconv.measuring.running.lockstep import run_in_lockstep
from hubconv.measuring.running.passes import Meter, passes_over
from hubconv.measuring.running.recorder import Recorder
from hubconv.measuring.running.sums import Sums, kl_per_unit
from hubconv.measuring.running.tape import Tape
from hubconv.measuring.statistics import Findings, Statistics
from hubconv.measuring.subject import not_finite

# In units of a forward run: the way back runs a layer again, and then passes its gradients.
_WORK_ON_THE_WAY_BACK = 2
_WORK_FOR_THE_HEAD = 2
_TOKENS_DRAWN_AT_ONCE = 32


def gather(model: LayeredModel, chunks: Sequence[torch.Tensor], meter: Meter) -> Findings:
    passes = passes_over(chunks, model, keeps_inputs=True)
    meter.expect(len(chunks) * (model.block_work * (1 + _WORK_ON_THE_WAY_BACK) + _head_work(model)))
    model.load_the_rest()
    recorder = Recorder(model)
    head = _Head(model)
    # The hooks add to the sums in the order of the calls, and so a measurement repeats exactly.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(mode=False):
        for some in passes:
            _run_pass(model, some, recorder, head, meter)
    head.sums.settle(0, model.matrix_of(model.head).slices())
    if not all(sums.is_finite for sums in (head.sums, *recorder.sums.values())):
        raise not_finite(model.label)
    meter.finish()
    return _findings(model, recorder, head.sums, sum(map(len, chunks)))


def _head_work(model: LayeredModel) -> int:
    return _WORK_FOR_THE_HEAD * model.work_of(model.head)


def _run_pass(
    model: LayeredModel, chunks: Sequence[torch.Tensor], recorder: Recorder, head: "_Head", meter: Meter
) -> None:
    def forward(call: Call) -> Any:
        if call.layer is model.head:
            meter.advance(_head_work(model))
            return head.predict(call.args[0])
        meter.advance(model.work_of(call.layer))
        return tape.run(call, model.compute)

    def backward(call: Call) -> Any:
        meter.advance(_WORK_ON_THE_WAY_BACK * model.work_of(call.layer))
        return recorder.compute(call)

    with tempfile.TemporaryFile(dir=model.scratch) as file:
        tape = Tape(file)
        run_in_lockstep(model, chunks, forward, head.start_gradients)
        tape.unwind(backward)
        recorder.leave_layer()


class _Head:
    """Predicts one chunk at a time, and sends its gradients back at once, since the logits are large."""

    def __init__(self, model: LayeredModel) -> None:
        self._model = model
        self._matrix = model.matrix_of(model.head)
        self.sums = Sums(1, self._matrix.columns, self._matrix.rows, is_transposed=False)
        self.sums.move_to(model.device)
        # On the CPU, so that every device draws the same numbers.
        self._generator = torch.Generator().manual_seed(0)
        self._waiting: list[tuple[torch.Tensor, torch.Tensor]] = []

    def predict(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self._model.logits(hidden.detach()).requires_grad_()
        self._waiting.append((hidden, logits))
        return logits

    def start_gradients(self, final: torch.Tensor) -> None:
        """Takes the logits after any cap or scale of the model's, and overwrites them."""
        hidden, logits = self._waiting.pop()
        gradient = final.detach()
        for rows in gradient[0].split(_TOKENS_DRAWN_AT_ONCE):
            rows.copy_(self._gradient_of_loss(rows))
        if final is not logits:
            (gradient,) = torch.autograd.grad(final, logits, gradient)
        back = torch.zeros_like(hidden)
        for rows, weights in self._matrix.slices():
            back += gradient[..., rows] @ weights
        squares = hidden.detach()[0].square()
        self.sums.add_inputs(0, squares)
        self.sums.add_gradients(0, squares, gradient[0].square_())
        hidden.backward(back, retain_graph=True)

    def _gradient_of_loss(self, logits: torch.Tensor) -> torch.Tensor:
        probabilities = logits.softmax(dim=-1)
        if probabilities[:, 0].isnan().any():
            raise not_finite(self._model.label)
        totals = probabilities.cumsum(dim=-1)
        uniform = torch.rand(len(logits), 1, generator=self._generator).to(logits.device)
        drawn = (totals < uniform * totals[:, -1:]).sum(dim=-1)
        probabilities[torch.arange(len(logits)), drawn] -= 1
        return probabilities


def _findings(model: LayeredModel, recorder: Recorder, head: Sums, tokens: int) -> Findings:
    origins = model.weights.origins
    is_tied = any(layer.table is model.head.table for layer in model.layers if layer is not model.head)
    findings = Findings(head.statistics(tokens), is_tied)
    for name, sums in recorder.sums.items():
        findings.matrices.update(_for_saved_tensors(model, name, sums.statistics(tokens)))
    for name, total in recorder.lookups.items():
        findings.lookups[origins[name].tensors[0].name] = total * kl_per_unit(tokens)
    return findings


def _for_saved_tensors(
    model: LayeredModel, name: str, loaded: Statistics
) -> Iterator[tuple[str, Statistics]]:
    """Undoes what transformers did as it loaded a weight. One that it rebuilt in another way is left out."""
    origin = model.weights.origins.get(name)
    if origin is None:
        return
    if origin.converter is None:
        yield origin.tensors[0].name, loaded
    elif origin.is_transposed:
        yield origin.tensors[0].name, replace(loaded, is_transposed=not loaded.is_transposed)
    elif not loaded.is_transposed:
        start = 0
        for experts in origin.stacks(model.weights.shape_of(name)):
            rows = slice(start, start + experts[0].shape[0])
            yield from ((tensor.name, loaded.of_some(number, rows)) for number, tensor in enumerate(experts))
            start = rows.stop
