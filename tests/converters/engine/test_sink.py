"""The sink, given chunks by hand and in any order."""

import hashlib
import random
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest

from hubconv import Cancelled
from hubconv_core.blob import MemoryBlob
from hubconv_core.encoder import Copy, Deviation
from hubconv_core.engine.sink import WINDOW_CHUNKS, Sink
from hubconv_core.plan import Item, PlannedFile
from hubconv_core.tensor import Rearranged, Spec, Tensor

PATH = Path("file")


class Store:
    def __init__(self):
        self.written = []

    def open(self, file):
        return PATH.open("wb")

    def finished(self, written):
        self.written.append(written)


class Stores(Copy):
    """An encoder that only says what is stored. The tests make the bytes."""

    def __init__(self, *specs):
        self._specs = specs

    def specs(self, tensor):
        return self._specs


def item_of(*specs):
    return Item(Tensor.of_file(MemoryBlob(specs[0].name, memoryview(b""))), Stores(*specs))


def spec(name, size):
    return Spec(name, "U8", (size,))


def encoded(*pieces, deviation=None):
    return tuple(np.frombuffer(piece, np.uint8) for piece in pieces), deviation


def opened(items, specs, store=None):
    sink = Sink(PlannedFile("file", b"head", items, specs), store or Store())
    sink.open()
    return sink


def one_long_item(chunks):
    """Each chunk is one byte: its own number."""
    item = item_of(spec("weight", chunks))
    sink = opened([item], item.specs)

    def put(ticket):
        sink.put(ticket, item, encoded(bytes([ticket])), ends_item=ticket == chunks - 1)

    return sink, put


@pytest.mark.parametrize("seed", range(10))
def test_chunks_in_any_order_give_the_same_file_and_its_hash(seed):
    sink, put = one_long_item(WINDOW_CHUNKS)
    for ticket in random.Random(seed).sample(range(WINDOW_CHUNKS), WINDOW_CHUNKS):
        assert sink.written is None
        put(ticket)
    content = b"head" + bytes(range(WINDOW_CHUNKS))
    assert PATH.read_bytes() == content
    assert (sink.written.size, sink.written.sha256) == (len(content), hashlib.sha256(content).hexdigest())


def test_many_workers_at_once():
    _, put = one_long_item(250)
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(put, range(250)))
    assert PATH.read_bytes() == b"head" + bytes(range(250))


def test_scales_wait_for_their_place_and_errors_add_up():
    first = item_of(spec("a", 4), spec("a.scale", 2))
    second = item_of(spec("b", 2))
    store = Store()
    sink = opened([first, second], [first.specs[0], second.specs[0], first.specs[1]], store)
    sink.put(0, first, encoded(b"AA", b"1", deviation=Deviation(1, 10)), ends_item=False)
    sink.put(1, first, encoded(b"aa", b"2", deviation=Deviation(2, 20, clamped=1)), ends_item=True)
    assert store.written == []
    sink.put(2, second, encoded(b"BB"), ends_item=True)
    assert PATH.read_bytes() == b"head" + b"AAaa" + b"BB" + b"12"
    assert store.written == [sink.written]
    assert sink.written.deviations == {"a": Deviation(3, 30, clamped=1)}


def test_rearranged_scales_are_written_once_all_are_there():
    scales = Rearranged("scales", "U8", (4,), 3, lambda whole: np.append(whole[::-1], np.uint8(ord("_"))))
    item = item_of(spec("weight", 3), scales)
    sink = opened([item], item.specs)
    sink.put(0, item, encoded(b"ww", b"12"), ends_item=False)
    sink.put(1, item, encoded(b"w", b"3"), ends_item=True)
    assert PATH.read_bytes() == b"head" + b"www" + b"321_"


@pytest.mark.parametrize("piece", [b"123", b"12345"], ids=["too few", "too many"])
def test_bytes_that_differ_from_the_plan_never_finish_a_file(piece):
    item = item_of(spec("weight", 4))
    store = Store()
    sink = opened([item], item.specs, store)
    with pytest.raises(RuntimeError, match="differ from the plan"):
        sink.put(0, item, encoded(piece), ends_item=True)
    sink.close()
    assert store.written == []


def test_a_chunk_beyond_the_window_waits_until_the_first_is_written():
    sink, put = one_long_item(WINDOW_CHUNKS + 1)
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(put, WINDOW_CHUNKS)
        for ticket in range(1, WINDOW_CHUNKS):
            put(ticket)
        assert wait([early], timeout=0.1).not_done
        put(0)
        early.result(timeout=20)
    assert sink.written.size == len(b"head") + WINDOW_CHUNKS + 1


def test_aborting_wakes_a_chunk_that_waits():
    sink, put = one_long_item(WINDOW_CHUNKS + 1)
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(put, WINDOW_CHUNKS)
        sink.abort()
        assert isinstance(early.exception(timeout=20), Cancelled)
    sink.close()
    assert sink.written is None
