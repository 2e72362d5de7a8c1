"""Takes all chunks of a text through one layer before any enters the next, so that each is read only once.

A model's `forward` takes one chunk through all its layers, and may pass anything between them. So each chunk
has its own call of `forward`, in a thread that stops at every layer. The caller's thread does the layer's
work. Only one thread runs at any moment, and so results repeat exactly.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch

from hubconv.measuring.running.layers import Call, Layer, LayeredModel


class _Abandoned(BaseException):
    """Ends a chunk's thread after a failure elsewhere."""


class _Chunk(threading.Thread):
    def __init__(self, model: LayeredModel, tokens: torch.Tensor) -> None:
        super().__init__(daemon=True)
        self._model = model
        self._tokens = tokens.to(model.device)[None]
        self._requests: SimpleQueue[Any] = SimpleQueue()
        self._replies: SimpleQueue[Any] = SimpleQueue()

    def run(self) -> None:
        try:
            self._requests.put(self._model.run_whole(self._tokens))
        except BaseException as error:
            self._requests.put(error)

    def ask(self, call: Call) -> Any:
        """Waits, in the chunk's thread, for the caller's thread to run the layer."""
        self._requests.put(call)
        reply = self._replies.get()
        if reply is _Abandoned:
            raise _Abandoned
        return reply

    def reply(self, result: Any) -> None:
        self._replies.put(result)

    def next_request(self) -> Any:
        """Waits for the chunk's next call, or at the end for its logits."""
        request = self._requests.get()
        if isinstance(request, BaseException):
            raise request
        return request


def run_in_lockstep(
    model: LayeredModel,
    chunks: Sequence[torch.Tensor],
    serve: Callable[[Call], Any],
    take_logits: Callable[[torch.Tensor], None],
) -> None:
    """Has `serve` answer each call of a layer, and gives `take_logits` each chunk's logits in turn."""
    waiting: dict[_Chunk, Any] = {}
    try:
        with _stopping_at(model.layers):
            for tokens in chunks:
                chunk = _Chunk(model, tokens)
                waiting[chunk] = None
                chunk.start()
                waiting[chunk] = chunk.next_request()
            while waiting:
                for chunk in list(waiting):
                    chunk.reply(serve(waiting[chunk]))
                    waiting[chunk] = chunk.next_request()
                    if not isinstance(waiting[chunk], Call):
                        take_logits(waiting.pop(chunk))
    finally:
        for chunk in waiting:
            chunk.reply(_Abandoned)


@contextmanager
def _stopping_at(layers: Sequence[Layer]) -> Iterator[None]:
    for layer in layers:
        layer.module.forward = partial(_stop_at, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.module.forward


def _stop_at(layer: Layer, *args: Any, **kwargs: Any) -> Any:
    thread = threading.current_thread()
    if isinstance(thread, _Chunk):
        return thread.ask(Call(layer, args, kwargs))
    # A block calls a module that it shares with the model, and has loaded that with its own weights.
    return type(layer.module).forward(layer.module, *args, **kwargs)
