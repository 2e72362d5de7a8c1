"""The prefetcher, on a blob that stands in for a file on the Hub."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from hubconv import Cancelled, HubconvError
from hubconv_core.blob import Extent, MemoryBlob
from hubconv_core.engine import prefetch
from hubconv_core.engine.prefetch import FetchPlan, Prefetcher, UnplannedRead
from tests.support.programs import wait_until

BLOCK = 100
CONTENT = random.Random(0).randbytes(50 * BLOCK)


class Remote(MemoryBlob):
    remote = True

    def __init__(self):
        super().__init__("weights.bin", memoryview(CONTENT))
        self.requests = []
        self.answers = threading.Event()
        self.answers.set()

    def read_into(self, offset, buffer):
        self.requests.append((offset, len(buffer)))
        self.answers.wait()
        super().read_into(offset, buffer)


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(prefetch, "BLOCK_BYTES", BLOCK)
    monkeypatch.setattr(prefetch, "AHEAD_BYTES", 4 * BLOCK)
    monkeypatch.setattr(prefetch, "MEMORY_BYTES", 8 * BLOCK)


@pytest.fixture
def blob():
    return Remote()


def fetching(reads, scratch=None):
    return closing(Prefetcher(FetchPlan(reads), scratch))


def read_in_time(fetcher, extent):
    """A read that hangs fails the test, and is woken when the fetcher closes."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(fetcher.read, extent).result(timeout=20).tobytes()
    finally:
        pool.shutdown(wait=False)


@pytest.mark.parametrize("seed", range(20))
def test_any_planned_reads_get_their_bytes_and_none_is_fetched_twice(blob, seed):
    rng = random.Random(seed)
    starts = [rng.randrange(len(CONTENT)) for _ in range(30)]
    reads = [Extent(blob, start, rng.randrange(min(4 * BLOCK, len(CONTENT) - start))) for start in starts]
    with fetching(reads) as fetcher:
        for extent in reads:
            assert read_in_time(fetcher, extent) == CONTENT[extent.offset : extent.end]
    fetched = [byte for offset, size in blob.requests for byte in range(offset, offset + size)]
    wanted = {byte for extent in reads for byte in range(extent.offset, extent.end)}
    assert sorted(fetched) == sorted(wanted)


def test_a_planned_read_may_come_in_pieces_from_several_threads(blob):
    pieces = [Extent(blob, start, 50) for start in range(0, len(CONTENT), 50)]
    with fetching([Extent(blob, 0, len(CONTENT))]) as fetcher, ThreadPoolExecutor(4) as pool:
        assert b"".join(piece.tobytes() for piece in pool.map(fetcher.read, pieces)) == CONTENT


def test_small_neighbours_share_a_request(blob):
    reads = [Extent(blob, start, 10) for start in range(0, BLOCK, 10)]
    with fetching(reads) as fetcher:
        read_in_time(fetcher, reads[0])
    assert blob.requests == [(0, BLOCK)]


def test_it_stays_only_a_little_ahead_of_the_reader(blob):
    with fetching([Extent(blob, 0, len(CONTENT))]) as fetcher:
        wait_until(lambda: len(blob.requests) >= 4)
        read_in_time(fetcher, Extent(blob, 0, 2 * BLOCK))
        wait_until(lambda: len(blob.requests) >= 6)
    assert len(blob.requests) == 6


def test_what_is_read_twice_and_outgrows_memory_goes_to_the_scratch_folder(blob, tmp_path):
    whole = Extent(blob, 0, len(CONTENT))
    assert FetchPlan([whole]).scratch_size == 0
    assert FetchPlan([whole, whole]).scratch_size == len(CONTENT) - prefetch.MEMORY_BYTES
    with fetching([whole, whole], tmp_path) as fetcher:
        assert [read_in_time(fetcher, whole) for _ in range(2)] == [CONTENT, CONTENT]
    assert sum(size for _, size in blob.requests) == len(CONTENT)
    with fetching([whole, whole], tmp_path / "absent") as fetcher, pytest.raises(FileNotFoundError):
        read_in_time(fetcher, whole)


@pytest.mark.parametrize(
    ("offset", "size"),
    [(0, 10), (195, 10), (350, 100), (400, 50), (700, 200), (2000, 10)],
    ids=["before", "into the start", "into a gap", "in a gap", "past the end", "after"],
)
def test_a_read_outside_the_plan_raises_and_costs_the_planned_ones_nothing(blob, offset, size):
    planned = [Extent(blob, 200, 200), Extent(blob, 600, 200)]
    with fetching(planned) as fetcher:
        with pytest.raises(UnplannedRead, match=f"{offset} to {offset + size} of weights.bin"):
            read_in_time(fetcher, Extent(blob, offset, size))
        for extent in planned:
            assert read_in_time(fetcher, extent) == CONTENT[extent.offset : extent.end]


def test_one_read_more_than_planned_raises(blob):
    extent = Extent(blob, 0, 250)
    with fetching([extent]) as fetcher:
        read_in_time(fetcher, extent)
        with pytest.raises(UnplannedRead):
            read_in_time(fetcher, extent)


def test_a_file_that_is_not_in_the_plan_raises_unless_it_is_local(blob):
    with fetching([Extent(blob, 0, 10)]) as fetcher:
        with pytest.raises(UnplannedRead):
            read_in_time(fetcher, Extent(Remote(), 0, 10))
        assert read_in_time(fetcher, Extent(MemoryBlob("local", memoryview(CONTENT)), 5, 5)) == CONTENT[5:10]


def test_a_failed_fetch_fails_the_read(blob, monkeypatch):
    def refuse(*_):
        raise HubconvError("The Hub kept failing.")

    monkeypatch.setattr(blob, "read_into", refuse)
    with fetching([Extent(blob, 0, 10)]) as fetcher, pytest.raises(HubconvError, match="kept failing"):
        read_in_time(fetcher, Extent(blob, 0, 10))


def test_closing_wakes_a_read_that_waits_for_a_stalled_connection(blob):
    blob.answers.clear()
    extent = Extent(blob, 0, 10)
    with ThreadPoolExecutor(1) as pool:
        with fetching([extent]) as fetcher:
            waiting = pool.submit(fetcher.read, extent)
            wait_until(lambda: blob.requests)
        assert isinstance(waiting.exception(timeout=20), Cancelled)
    blob.answers.set()
