"""Compares what two models predict for a text, as llama-perplexity does: on the second half of each chunk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any

import torch

from hubconv.measuring.running.layers import Call, LayeredModel
from hubconv.measuring.running.lockstep import run_in_lockstep
from hubconv.measuring.running.passes import Meter, passes_over
from hubconv.measuring.subject import check_scratch, not_finite

_TOKENS_AT_ONCE = 32
# The probability of anything below this is 0 in float32 too.
_LEAST_LOGARITHM = -1000.0


@dataclass
class Comparison:
    """Sums over the tokens."""

    tokens: int = 0
    kl: float = 0.0
    agreements: int = 0


class Reference:
    """The original's predictions, in a scratch file."""

    def __init__(
        self, model: LayeredModel, chunks: Sequence[torch.Tensor], file: IO[bytes], meter: Meter
    ) -> None:
        self._chunks = chunks
        self._file = file
        self._shapes: list[torch.Size] = []
        self._favourites: list[torch.Tensor] = []
        scored = sum(len(chunk[_scored(len(chunk))]) for chunk in chunks)
        size = torch.float16.itemsize * scored * model.head.module.out_features
        check_scratch(model.scratch, size + model.scratch_for_tables)
        _predict(model, chunks, self._keep, meter)

    def compare(self, model: LayeredModel, meter: Meter) -> Comparison:
        comparison = Comparison()
        kept = zip(self._shapes, self._favourites, strict=True)
        self._file.seek(0)

        def add(logarithms: torch.Tensor) -> None:
            shape, favourites = next(kept)
            stored = torch.empty(shape, dtype=torch.float16)
            self._file.readinto(stored.numpy().data)  # type: ignore[attr-defined]
            # Normalizing again makes the rounding to 16 bits count only to second order.
            expected = stored.float().log_softmax(dim=-1)
            comparison.tokens += len(logarithms)
            comparison.kl += float((expected.exp() * (expected - logarithms)).sum(dtype=torch.float64))
            comparison.agreements += int((logarithms.argmax(dim=-1) == favourites).sum())

        _predict(model, self._chunks, add, meter)
        return comparison

    def _keep(self, logarithms: torch.Tensor) -> None:
        self._shapes.append(logarithms.shape)
        self._favourites.append(logarithms.argmax(dim=-1))
        self._file.write(logarithms.half().numpy().data)


def work_to_predict(model: LayeredModel, chunks: Sequence[torch.Tensor]) -> int:
    return len(chunks) * (model.block_work + model.work_of(model.head) // 2)


def _scored(length: int) -> slice:
    """Gives the places that have enough text before them, and a token after them."""
    return slice(length // 2, length - 1)


def _predict(
    model: LayeredModel, chunks: Sequence[torch.Tensor], take: Callable[[torch.Tensor], None], meter: Meter
) -> None:
    """Gives `take` the logarithms of the probabilities, for a few tokens at a time."""

    def serve(call: Call) -> Any:
        if call.layer is not model.head:
            meter.advance(model.work_of(call.layer))
            return model.compute(call)
        meter.advance(model.work_of(model.head) // 2)
        hidden = call.args[0]
        return model.logits(hidden[:, _scored(hidden.shape[1])])

    def take_logits(logits: torch.Tensor) -> None:
        for rows in logits[0].split(_TOKENS_AT_ONCE):
            logarithms = rows.log_softmax(dim=-1).clamp(min=_LEAST_LOGARITHM).cpu()
            if logarithms.isnan().any():
                raise not_finite(model.label)
            take(logarithms)

    passes = passes_over(chunks, model, keeps_inputs=False)
    model.load_the_rest()
    with torch.no_grad():
        for some in passes:
            run_in_lockstep(model, some, serve, take_logits)
    model.unload()
