"""A push goes on where it stopped, and gets by without room for a whole file."""

import json
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

import hubconv
from hubconv.publishing import workplace
from hubconv_core.schemes.fp8 import RowScaledFp8
from tests.hub import ALICE
from tests.support.files import contents, failing, llama_folder
from tests.support.llama_cpp import save_model
from tests.support.long_jobs import in_small_pieces, interrupted_after, kept_files, long_model, source_size

REPO = "alice/model-FP8"
UPLOADS = "PUT /upload|/xorbs/"
pytestmark = pytest.mark.usefixtures("scratch")


def publish(how="push", to="fp8", **options):
    return hubconv.convert("lab/model", to, token=ALICE, **{how: True}, **options)


def is_as_unbroken(hub, to="fp8", repo=REPO, **options):
    hubconv.convert("lab/model", to, output="fresh", **options)
    expected = contents("fresh")
    files = hub.repos[repo].files
    del expected["README.md"]
    assert json.loads(files["hubconv.json"])["outputs"] == json.loads(expected.pop("hubconv.json"))["outputs"]
    return expected.items() <= files.items()


class TestResuming:
    @pytest.fixture(autouse=True)
    def _model(self, hub, monkeypatch):
        in_small_pieces(monkeypatch)
        long_model(hub)

    def fail_at_the_commit(self, hub, how="push"):
        hub.fail("/commit/", 429, times=999)
        with failing("rate limit.* of finished work was kept in"):
            publish(how, max_shard_size="1MB")
        hub.faults.clear()
        hub.calls.clear()

    @pytest.mark.parametrize("how", ["push", "pr"])
    def test_after_a_failed_commit_no_shard_is_fetched_or_sent_again(self, hub, scratch, route, how):
        self.fail_at_the_commit(hub, how)
        assert sum(path.stat().st_size for path in kept_files(scratch)) < 50_000
        result = publish(how, max_shard_size="1MB")
        assert result.fetch_bytes < 0.01 * source_size() > hub.bytes_served("GET /cdn/.*safetensors")
        # The card's picture is the only upload.
        assert len(hub.matching(UPLOADS)) <= 1
        assert hubconv.verify(REPO if how == "push" else "hf://lab/model@refs/pr/1/fp8").ok
        assert not list(scratch.iterdir())

    @pytest.mark.parametrize("shard", [None, "1MB"])
    def test_ctrl_c_keeps_the_uploads_and_the_file_in_hand(self, hub, shard):
        with interrupted_after(40) as caught:
            publish(max_shard_size=shard)
        assert "the same command goes on" in caught.value.__notes__[-1]
        assert (REPO in hub.repos) == bool(shard)
        assert publish(max_shard_size=shard).fetch_bytes < 0.6 * source_size()
        assert is_as_unbroken(hub, max_shard_size=shard)

    def test_a_file_that_was_whole_is_only_uploaded(self, hub):
        hub.fail("PUT /upload", 503, times=999)
        with failing("kept failing while uploading.* was kept in"):
            publish()
        hub.faults.clear()
        assert publish().fetch_bytes < 0.01 * source_size()
        assert is_as_unbroken(hub)

    def test_uploads_that_the_hub_has_dropped_are_made_again(self, hub, notices):
        self.fail_at_the_commit(hub)
        shards = [oid for oid, data in hub.objects.items() if 500_000 < len(data) < 1_100_000]
        for oid in shards[:2]:
            del hub.objects[oid]
        assert 0.1 < publish(max_shard_size="1MB").fetch_bytes / source_size() < 2.5 / len(shards)
        assert "dropped" in notices()
        assert is_as_unbroken(hub, max_shard_size="1MB")

    def test_uploads_to_a_repo_that_was_deleted_do_not_count(self, hub):
        self.fail_at_the_commit(hub)
        del hub.repos[REPO]
        assert publish(max_shard_size="1MB").fetch_bytes > source_size()

    def test_a_commit_that_landed_after_all_leaves_nothing_behind(self, hub, scratch):
        self.fail_at_the_commit(hub)
        shutil.copytree(scratch, "saved")
        publish(max_shard_size="1MB")
        shutil.copytree("saved", scratch, dirs_exist_ok=True)
        assert publish(max_shard_size="1MB").outputs[0].status == "up to date"
        assert not list(scratch.iterdir())

    def test_the_folder_is_private_and_holds_no_token_or_link(self, hub, scratch):
        self.fail_at_the_commit(hub)
        (folder,) = scratch.iterdir()
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert not [
            data for data in contents(folder).values() if ALICE.encode() in data or b"signed=" in data
        ]

    def test_a_folder_that_someone_planted_is_left_alone(self, hub, scratch):
        self.fail_at_the_commit(hub)
        (folder,) = scratch.iterdir()
        scratch.chmod(0o1777)
        shutil.move(folder, "theirs")
        folder.symlink_to(Path("theirs").absolute())
        before = contents("theirs")
        assert publish(max_shard_size="1MB").fetch_bytes > source_size()
        assert contents("theirs") == before


def test_the_default_folder_outlasts_a_restart(monkeypatch, scratch):
    monkeypatch.setattr(workplace, "_LASTING_TEMPORARY", Path.cwd())
    assert workplace.work_root() == scratch
    monkeypatch.delenv("TMPDIR")
    monkeypatch.setattr(tempfile, "tempdir", "/tmp")
    assert workplace.work_root() == Path.cwd()


class TestLargerThanTheDisk:
    @pytest.fixture(autouse=True)
    def _model(self, hub, monkeypatch):
        hub.add("lab/model", llama_folder("source", layers=24, width=1024))
        usage = shutil.disk_usage(".")
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=3_000_000))

    def is_right(self, hub, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("hubconv.output.local_conversion.check_disk", lambda *_: None)
            return is_as_unbroken(hub, **options)

    def test_it_is_published_and_the_plan_gives_the_bytes_to_fetch(self, hub, scratch, route):
        plan = publish(dry_run=True)
        assert plan.scratch_bytes < 100_000 and plan.outputs[0].weight_bytes > 20_000_000
        assert round(plan.fetch_bytes / source_size(), 1) == {"lfs": 2, "xet": 1}[route]
        assert "too large for the scratch space" in plan.outputs[0].notes[-1]
        on_disk = []
        hub.fail(UPLOADS, lambda _: on_disk.append(sum(map(len, contents(scratch).values()))), times=999)
        hub.calls.clear()
        assert publish().fetch_bytes == plan.fetch_bytes == hub.bytes_served("GET (/lab/.*/resolve|/cdn)/")
        assert max(on_disk) < 100_000
        assert self.is_right(hub)

    @pytest.mark.parametrize("fault", ["part", "part too large to hold", "expired links", "one request"])
    def test_lfs_faults(self, hub, monkeypatch, fault):
        if fault == "expired links":
            hub.fail("PUT /upload/.*/3", lambda _: setattr(hub, "link_epoch", 1))
        elif fault == "one request":
            hub.part_bytes = 10**9
            hub.fail("PUT /upload", "drop")
        else:
            hub.fail("PUT /upload/.*/3", 503, times=2)
        if fault != "part":
            monkeypatch.setattr("hubconv.uploading.lfs._MOST_HELD_BYTES", 1000)
        publish()
        assert hub.faults[0].fired
        assert (hub.bytes_served("GET /cdn/") < 2.1 * source_size()) == (fault == "part")
        assert self.is_right(hub)

    def test_the_first_pass_is_not_repeated(self, hub):
        hub.fail("PUT /upload/.*/3", 503, times=999)
        with failing("The result of the first pass was kept"):
            publish()
        hub.faults.clear()
        assert publish().fetch_bytes < 1.1 * source_size()
        assert self.is_right(hub)

    def test_a_second_pass_with_other_bytes_is_never_completed(self, hub, monkeypatch):
        encode = RowScaledFp8.encode

        def with_a_flipped_bit(encoder, chunk):
            encoded = encode(encoder, chunk)
            encoded[0][0][0] ^= 1
            return encoded

        hub.fail("objects/batch", lambda _: monkeypatch.setattr(RowScaledFp8, "encode", with_a_flipped_bit))
        with failing("came out differently"):
            publish()
        assert not hub.matching("POST /upload|/commit/")

    def test_a_source_that_fails_during_the_upload_is_named(self, hub, route):
        hub.fail("objects/batch|xet-write-token", lambda _: hub.fail("GET /cdn/", 500, times=999))
        with failing("kept failing while reading model.safetensors"):
            publish()
        assert not hub.matching("/commit/")


def test_max_scratch_pipes_only_as_many_files_as_it_must(hub):
    save_model("wide", "llama", hidden_size=512, intermediate_size=4096, num_hidden_layers=3)
    hub.add("lab/model", Path("wide"))
    result = publish(to="gguf:q4_0,q8_0,f16", max_scratch="25MB")
    assert [any("scratch" in note for note in each.notes) for each in result.outputs] == [False, True, True]
    assert result.scratch_bytes < 25_000_000
    assert is_as_unbroken(hub, "gguf:q4_0,q8_0,f16", "alice/model-GGUF")
    with failing("--max-scratch is for a job that publishes", hubconv.UsageError):
        publish(max_scratch="1GB", output="out")
    with failing("needs .* of scratch space at the least. Raise --max-scratch"):
        publish(to="png", max_scratch="1MB")
    assert "alice/model-PNG" not in hub.repos and not os.listdir(tempfile.gettempdir())
