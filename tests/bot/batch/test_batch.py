"""Jobs files, run here and on a real Ray cluster."""

import json
import os
import signal
from pathlib import Path

import pytest

import hubconv
from hubconv import UsageError
from hubconv.batch.jobs_file import read_jobs
from tests.hub import ALICE
from tests.support.files import cli, contents, failing, llama_folder, write
from tests.support.llama_cpp import save_model
from tests.support.programs import ROOT, wait_until
from tests.support.ray_cluster import busy_workers

JOBS = """\
defaults:
  source: lab/model
  to: fp8

jobs:
  - output: out/é
    keep: "*.0.*"
  - source: lab/typo
  - {source: source, to: [fp32], output: out/wide, max-shard-size: 20kB}
  - {source: out/wide, to: fp16, output: out/chained}
  - push: true
"""


def batch(*options):
    result = cli("batch", "jobs.yaml", "--json", *options, env={**os.environ, "HF_TOKEN": ALICE})
    assert result.stdout, result.stderr
    result.jobs = json.loads(result.stdout)["jobs"]
    result.statuses = [job["outputs"][0]["status"] if job["outputs"] else "failed" for job in result.jobs]
    return result


def test_a_failure_does_not_stop_the_rest_and_a_rerun_skips_what_is_done(hub, upstream):
    write("jobs.yaml", JOBS)
    first = batch()
    assert (first.returncode, first.statuses) == (
        1,
        ["converted", "failed", "converted", "converted", "published"],
    )
    assert "lab/typo was not found" in first.stderr.splitlines()[-4]
    hub.add("lab/typo", Path("source"))
    second = batch()
    assert (second.returncode, second.statuses) == (0, ["up to date", "converted", *["up to date"] * 3])
    llama_folder("source", layers=4, seed=8)
    assert "already exists" in batch().jobs[2]["error"]


def test_all_jobs_are_checked_before_the_first_starts(hub, upstream):
    write(
        "jobs.yaml",
        JOBS + "  - to: fp7\n  - {ouput: x}\n  - ./nowhere\n  - {push: maybe}\n  - {family: none}\n",
    )
    result = cli("batch", "jobs.yaml")
    assert (result.returncode, hub.calls) == (2, [])
    for expected in ("Job 6: There is no target", "Did you mean output?", "Job 8", "Job 9", "Job 10"):
        assert expected in result.stderr
    write("jobs.yaml", JOBS)
    assert "needs a token" in cli("batch", "jobs.yaml").stderr
    assert not Path("out").exists()


def test_a_batch_asks_once_whose_token_it_is(hub, upstream):
    jobs = "jobs: [{to: fp8, push: yes}, {to: int8, push: yes}, {to: fp16, pr: yes}, {to: fp16, pr: yes}]"
    write("jobs.yaml", f"defaults: {{source: lab/model}}\n{jobs}")
    assert batch().statuses == ["published", "published", "published", "up to date"]
    assert len(hub.matching("whoami")) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_means_the_same(encoding):
    llama_folder("source")
    saved = (
        JOBS.replace("\n", "\r\n\r\n")
        .replace("to: fp8", "To: FP8 ")
        .replace("max-shard-size", "max_shard_size")
    )
    assert read_jobs(write("saved.yaml", saved.encode(encoding))) == read_jobs(write("jobs.yaml", JOBS))


def test_values_stay_as_typed_and_null_undoes_a_default():
    text = "defaults: {to: fp8, push: yes}\njobs:\n- {source: a/b, revision: 1.10, push: null}"
    (job,) = read_jobs(write("jobs.yaml", text))
    assert (job.revision, job.push) == ("1.10", False)
    assert len(read_jobs(ROOT / "docs/jobs.yaml")) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no list of jobs"),
        ("- a/b", "no list of jobs"),
        ("jobs: [a/b]\ndefault: {to: fp8}", "unknown sections: default"),
        ("jobs: [a/b]\nversion: 2", "Upgrade"),
        ("jobs:\n- source: a/b\n  to: fp8\n  To: fp16", "line 4: to is given twice"),
        ("jobs:\n- source: a/b\n  keep: *.q", "line 3.*quote globs"),
        ("jobs:\n\t- a/b", "line 2.*spaces"),
        ("jobs: " + "[" * 3000, "nests too deeply"),
        ("jobs: [" + "a/b," * 1001 + "]", "over 1,000 jobs"),
        ("#" * 300_000, "over 256,000 bytes"),
        (b"jobs: [\xe9]", "UTF-8"),
        ("defaults: {to: fp8, output: o, overwrite: yes}\njobs: [a/b, a/c]", "overwrite an earlier job"),
        ("jobs: [{source: a/b, to: &x [*x]}]", "not valid YAML"),
    ],
    ids=range(13),
)
def test_bad_jobs_files(text, message):
    with failing(message, UsageError):
        read_jobs(write("jobs.yaml", text))


@pytest.mark.slow
def test_ray_gives_the_same_hashes_also_when_workers_are_killed(hub, upstream, cluster):
    address, session, logs = cluster
    write("jobs.yaml", JOBS)
    alone = batch()
    expected = contents("out")
    published = hub.repos.pop("alice/model-FP8").files
    Path("out").rename("first")
    killed = []

    def kill_workers(_call):
        killed.extend(wait_until(lambda: busy_workers(session, "_run_in")))
        for pid in killed:
            os.kill(pid, signal.SIGKILL)

    hub.fail("GET .*/tokenizer.json", kill_workers)
    on_ray = batch("--ray", address)
    assert killed
    assert [job["error"] for job in on_ray.jobs] == [job["error"] for job in alone.jobs]
    assert (contents("out"), hub.repos["alice/model-FP8"].files) == (expected, published)
    assert not [name for name, data in contents(logs).items() if ALICE.encode() in data]


@pytest.mark.slow
def test_four_gguf_types_share_one_folder_on_ray(hub, cluster):
    save_model("tiny", "llama")
    hub.add("lab/tiny", Path("tiny"))
    # The same folder under two spellings, which only the lock can tell.
    places = ["null", "null", "tiny-GGUF", "link"]
    Path("link").symlink_to("tiny-GGUF")
    types = ["q8_0", "q5_0", "q4_1", "q4_0"]
    jobs = [f"{{to: 'gguf:{name}', output: {place}}}" for name, place in zip(types, places, strict=True)]
    write("jobs.yaml", f"defaults: {{source: lab/tiny}}\njobs: [{', '.join(jobs)}]")
    assert batch("--ray", cluster[0]).statuses == ["converted"] * 4
    verified = hubconv.verify("tiny-GGUF")
    assert (verified.problems, verified.files) == ([], 4)


@pytest.mark.slow
def test_a_local_cluster_brings_its_own_settings_and_jobs_keep_the_real_home(upstream, ray_home, watched):
    write("jobs.yaml", "jobs: [{source: lab/model, to: fp8, output: ~/out}]")
    assert batch("--ray", "local").statuses == ["converted"]
    assert (ray_home / "out/model.safetensors").is_file()
    (config,) = wait_until(lambda: watched("config"))
    assert Path(config).parent != ray_home
    assert watched("node") == {"127.0.0.1"}
    assert not (ray_home / ".ray").exists()
