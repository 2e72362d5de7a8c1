"""The Space's parts that need no server: estimates, zips, advice, wording and cards."""

import io
import random
import re
import zipfile
from pathlib import Path

import pytest

from hubconv import Progress
from hubconv.notices import Event
from hubconv_core.loaders.base import loader_named
from hubconv_core.phrases import Setting
from hubconv_core.tables.loaders import LOADERS
from hubconv_core.tables.targets import TARGETS
from hubconv_space.apps import APPS, format_title, quality_of
from hubconv_space.fields import LABELS, OPTIONS
from hubconv_space.jobs.downloads import Downloads
from hubconv_space.jobs.parcels import zipped
from hubconv_space.jobs.timeline import Step, Timeline
from hubconv_space.limits import Limits
from hubconv_space.web.markdown import markdown_html
from hubconv_space.wording import as_field, reworded
from tests.support.files import contents, write
from tests.support.programs import wait_until

GB = 10**9


class Job:
    """A timeline with a clock that the test moves."""

    def __init__(self):
        self.now = 0
        self.timeline = Timeline(lambda: self.now)
        self.done = {"converting": 0, "uploading": 0}

    def run(self, seconds, **rates):
        for _ in range(seconds):
            self.now += 1
            for stage, rate in rates.items():
                self.done[stage] = min(self.done[stage] + rate, 12 * GB)
                self.timeline.note_progress(Progress(stage, self.done[stage], 12 * GB))
        return self.timeline.estimate(publishes="uploading" in rates)


def test_the_estimate_of_one_large_file_counts_its_upload():
    job = Job()
    assert job.run(2, converting=GB // 50, uploading=1000) is None
    assert (
        job.run(298, converting=GB // 50, uploading=1000) == "About 5 min of converting, and then the upload"
    )
    assert job.run(300, converting=GB // 50, uploading=0) is None
    assert job.timeline.step is Step.UPLOADING
    assert job.run(60, uploading=GB // 100) == "About 19 min left"
    assert job.run(1120, uploading=GB // 100) == "Less than a minute left"
    # The last bytes have been sent, and the Hub has yet to take them.
    assert job.run(30, uploading=GB // 100) is None


def test_the_estimate_of_shards_follows_the_slower_side_and_ends_with_a_stall():
    job = Job()
    assert job.run(120, converting=GB // 25, uploading=GB // 100) == "About 18 min left"
    job.timeline.note_event(Event.HUB_FAILS, "Waiting.")
    assert job.timeline.estimate(publishes=True) is None
    job.timeline.note_event(Event.HUB_ANSWERS, "It answers.")
    assert job.timeline.estimate(publishes=True) == "About 18 min left"
    assert job.run(40, converting=0, uploading=0) is None


def test_the_estimate_does_not_waver_between_bursts():
    job = Job()
    job.run(1, converting=12 * GB)
    minutes = []
    for second in range(400):
        estimate = job.run(1, uploading=0 if second % 10 else GB // 5)
        minutes += map(int, re.findall(r"\d+", estimate or ""))
    assert (minutes[0], minutes[-1]) == (10, 3)
    assert minutes == sorted(minutes, reverse=True)


def test_the_estimate_of_a_download():
    assert Job().run(60, converting=GB // 50) == "About 9 min left"


def test_any_range_of_a_zip_is_that_part_of_the_whole(tmp_path):
    seeded = random.Random(0)
    files = {"a/ü.bin": seeded.randbytes(3_000_000), "empty": b"", "z.json": b"{}"}
    parcel = zipped(
        "x.zip", {name: write(name, data).resolve() for name, data in files.items()}, tmp_path, int
    )
    whole = b"".join(parcel.read(tmp_path, 0, parcel.size))
    with zipfile.ZipFile(io.BytesIO(whole)) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == files
    assert (tmp_path / ".x.zip.headers").stat().st_size < 1000
    places = [*range(60), *range(len(whole) - 400, len(whole) + 1)]
    for _ in range(50):
        start, end = sorted(seeded.sample(places, 2))
        assert b"".join(parcel.read(tmp_path, start, end)) == whole[start:end]


def test_downloads_expire_and_the_oldest_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("HUBCONV_MAX_DISK", "25B")
    monkeypatch.setenv("HUBCONV_DOWNLOAD_TIME", "2s")
    downloads = Downloads(tmp_path / "kept", Limits.from_environment())
    for name in "abc":
        downloads.keep(name, write(f"{name}/file", "0123456789").parent)
    assert sorted(contents("kept")) == ["b/file", "c/file"]
    assert downloads.seconds_left("a") is None
    wait_until(lambda: not list(Path("kept").iterdir()))


def test_every_loader_is_an_app_that_reads_its_usual_formats():
    assert APPS.keys() == LOADERS.keys()
    for app in APPS.values():
        assert set(app.usual) <= loader_named(app.loader).writers.keys()


def test_every_target_has_a_title_of_its_own_and_a_quality():
    assert len({format_title(name) for name in TARGETS}) == len(TARGETS)
    assert all(map(quality_of, TARGETS))


def test_every_option_that_a_server_can_offer_has_a_field():
    elsewhere = {"push", "pr", "private", "public", "gated"}
    command_line_only = {"output", "family", "evaluate", "text", "device", "dry-run"}
    the_servers_own = {"patience", "threads", "max-scratch", "ray"}
    assert OPTIONS.keys() - LABELS.keys() == elsewhere | command_line_only | the_servers_own
    assert not any("--" in as_field(Setting(name, value)) for name in OPTIONS for value in (None, "x"))


@pytest.mark.parametrize(
    ("note", "expected"),
    [
        ("Convert again with --keep.", "Convert again with “Keep in full precision”."),
        ("For vLLM, convert with --for vllm.", "For vLLM, convert with “vLLM”."),
        ("--overwrite adds them.", "“Replace files that are in the way” adds them."),
        (
            "Run `llama-cli --file x`, on a--file or --other.",
            "Run `llama-cli --file x`, on a--file or --other.",
        ),
    ],
)
def test_a_note_names_fields_and_not_flags(note, expected):
    assert reworded(note) == expected


def test_a_card_that_its_owner_edited_loads_nothing_and_runs_nothing():
    text = (
        "<script>1</script>\n\n![x](https://example.com/pixel.png) [a](javascript:1) [b](./file)\n\n"
        "<details><summary><b onclick=1>c</b></summary>\n\n[d](https://example.com)\n\n</details>"
    )
    html = markdown_html(text, picture="AAAA")
    assert set(re.findall(r"<(\w+)", html)) == {"p", "details", "summary", "a"}
    assert re.findall("<a [^>]*", html) == [
        '<a href="https://example.com" target="_blank" rel="noopener noreferrer"'
    ]
