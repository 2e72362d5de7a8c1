"""The Action's own steps, run as GitHub's runner would run them, and the linters on all workflows."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import yaml

from hubconv.job.request import Request
from hubconv_core.tables.option import options_of
from tests.hub import ALICE
from tests.support.cards import first_table
from tests.support.files import cli, contents, write
from tests.support.llama_cpp import save_model
from tests.support.measuring import short_text
from tests.support.programs import ROOT, program

FOLDER = ROOT / ".github/actions/convert"
ACTION = yaml.safe_load((FOLDER / "action.yml").read_text())
KEYS, INSTALL, CONVERT = (step for step in ACTION["runs"]["steps"] if "run" in step)


def run_step(step, context, environment):
    assert "${{" not in step["run"]
    own = {
        name: context.get(re.fullmatch(r"\${{ (.*) }}", value)[1], "") for name, value in step["env"].items()
    }
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    return subprocess.run(
        command, env={**environment, **own, "GITHUB_ACTION_PATH": str(FOLDER)}, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def runner_temp(real_environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runner")
    result = run_step(INSTALL, {}, {**real_environment, "RUNNER_TEMP": str(folder)})
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture
def action(runner_temp):
    def run(**inputs):
        files = {name: str(write(name, "").absolute()) for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
        context = {f"inputs.{name}": value for name, value in inputs.items()}
        result = run_step(CONVERT, context, {**os.environ, **files, "RUNNER_TEMP": str(runner_temp)})
        result.outputs = dict(line.split("=", 1) for line in Path("GITHUB_OUTPUT").read_text().splitlines())
        result.summary = Path("GITHUB_STEP_SUMMARY").read_text()
        assert ALICE not in result.stdout + result.stderr + result.summary
        return result

    return run


@pytest.mark.network
def test_it_installs_without_torch(runner_temp):
    installed = {path.name for path in runner_temp.glob("hubconv/lib/*/site-packages/*")}
    assert "numba" in installed
    assert not installed & {"torch", "gradio", "ray"}


def cache_keys(runner_temp, **inputs):
    context = {f"inputs.{name}": value for name, value in inputs.items()}
    output = write("keys", "").absolute()
    result = run_step(
        KEYS, context, {**os.environ, "GITHUB_OUTPUT": str(output), "RUNNER_TEMP": str(runner_temp)}
    )
    assert result.returncode == 0, result.stderr
    return dict(line.split("=", 1) for line in output.read_text().splitlines())


def test_jobs_share_a_cache_where_they_can(tmp_path):
    fp8 = cache_keys(tmp_path, to="fp8")
    gguf = cache_keys(tmp_path, to="gguf\nkernels=$(touch hit)", job='{"push": true}')
    assert fp8 == cache_keys(tmp_path, to="fp8", evaluate="false")
    assert fp8["install"] == gguf["install"] != cache_keys(tmp_path, to="gguf", fit="1GB")["install"]
    assert fp8["kernels"] != gguf["kernels"] and gguf["kernels"].startswith(fp8["any-kernels"])
    assert set(re.findall(r"steps\.caches\.outputs\.([\w-]+)", str(ACTION))) == fp8.keys()


@pytest.mark.network
def test_with_its_caches_back_a_new_runner_installs_and_compiles_nothing(
    runner_temp, upstream, action, monkeypatch
):
    action(source="lab/model", to="fp8", output="first")
    steps = [step for step in ACTION["runs"]["steps"] if step.get("uses", "").startswith("actions/cache@")]
    names = [line.rpartition("/")[2] for step in steps for line in step["with"]["path"].splitlines()]
    kept = [name for name in names if (runner_temp / name).exists()]
    subprocess.run(["tar", "-cf", "caches.tar", "-C", runner_temp, *kept], check=True)
    for path in runner_temp.iterdir():
        shutil.rmtree(path)
    subprocess.run(["tar", "-xf", "caches.tar", "-C", runner_temp], check=True)
    offline = {"RUNNER_TEMP": str(runner_temp), "UV_OFFLINE": "1", "UV_NO_CACHE": "1"}
    assert run_step(INSTALL, {}, {**os.environ, **offline}).returncode == 0
    monkeypatch.setenv("NUMBA_DEBUG_CACHE", "1")
    printed = action(source="lab/model", to="fp8", output="second").stdout
    assert "data loaded from" in printed and "data saved to" not in printed


def test_the_workflow_in_the_guide_can_be_pasted():
    workflow = re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/action.md").read_text())[1]
    # actionlint checks the inputs only of an action in the same repository.
    local = re.sub(r"OWNER/hubconv/(\S+)@COMMIT", r"./\1", workflow)
    command = [program("actionlint"), "-stdin-filename", ".github/workflows/convert.yml", "-"]
    result = subprocess.run(command, input=local, cwd=ROOT, capture_output=True, text=True)
    assert local != workflow and result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("inputs", "extras"),
    [
        ({"fit": "12GB"}, "measure"),
        ({"imatrix": "AUTO"}, "measure"),
        ({"job": '{"evaluate": true}'}, "measure"),
        ({"fit": "12GB", "imatrix": "none", "evaluate": "false"}, ""),
        ({"job": "no JSON"}, ""),
        ({"ray": "local", "evaluate": "true"}, "measure,ray"),
    ],
)
def test_only_a_job_that_runs_a_model_asks_for_torch(inputs, extras, monkeypatch):
    for name, value in INSTALL["env"].items():
        monkeypatch.setenv(name, inputs.get(value.removeprefix("${{ inputs.").removesuffix(" }}"), ""))
    command = [sys.executable, "-m", "hubconv.cli.action", "--extras"]
    assert subprocess.check_output(command, text=True).strip() == extras


@pytest.mark.slow
def test_a_fitted_and_evaluated_job_has_kl_in_its_summary(monkeypatch):
    save_model("source", "llama")
    inputs = {"SOURCE": "source", "TO": "gguf", "FIT": "6bpw\n7bpw", "EVALUATE": "true", "TEXT": short_text()}
    for name, value in inputs.items():
        monkeypatch.setenv(f"INPUT_{name}", str(value))
    for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY"):
        monkeypatch.setenv(name, name)
    subprocess.run([sys.executable, "-m", "hubconv.cli.action"], check=True, capture_output=True)
    rows = first_table(Path("GITHUB_STEP_SUMMARY").read_text())
    assert [row["Format"] for row in rows] == ["gguf in 6bpw", "gguf in 7bpw"]
    assert float(rows[0]["KL"]) > float(rows[1]["KL"]) > 0


def test_every_option_is_an_input():
    names = {*(option.name for option in options_of(Request)), "job", "token"}
    assert ACTION["inputs"].keys() == {*names, "cache"}
    passed = {f"INPUT_{name.upper().replace('-', '_')}": f"${{{{ inputs.{name} }}}}" for name in names}
    assert CONVERT["env"] == passed


@pytest.mark.network
def test_a_schedule_converts_only_when_the_source_has_changed(hub, upstream, action):
    write("numpy.py", "raise SystemExit('The workspace was imported.')")
    inputs = {"source": "lab/model", "to": "FP8", "push": "true", "pr": "false", "token": ALICE}
    first = action(**inputs)
    second = action(**inputs)
    upstream.update({"notes.txt": b"new"})
    assert [run.outputs.get("changed") for run in (first, second, action(**inputs))] == [
        "true",
        "false",
        "true",
    ]
    assert first.outputs.keys() == ACTION["outputs"].keys()
    assert first.outputs["url"] == second.outputs["url"] == f"{hub.url}/alice/model-FP8"
    assert int(first.outputs["size"]) == len(hub.repos["alice/model-FP8"].files["model.safetensors"])
    assert f"[published]({first.outputs['url']})" in first.summary


@pytest.mark.network
class TestOidc:
    @pytest.fixture
    def publish(self, action):
        return partial(action, source="lab/model", to="fp8", push="true", repo="alice/model-FP8")

    @pytest.fixture(autouse=True)
    def _workflow_as_the_docs_show_it(self, hub, upstream, monkeypatch):
        monkeypatch.setenv("GITHUB_ACTIONS", "true")
        monkeypatch.setenv("HF_OIDC_RESOURCE", "alice/model-FP8")
        # `permissions: id-token: write` makes GitHub set these two.
        monkeypatch.setenv("ACTIONS_ID_TOKEN_REQUEST_URL", f"{hub.url}/github/actions/id-token")
        monkeypatch.setenv("ACTIONS_ID_TOKEN_REQUEST_TOKEN", "runner")

    def test_it_publishes_with_no_secret(self, hub, publish):
        hub.add("alice/model-FP8", {}, publisher_token=ALICE)
        result = publish()
        assert result.outputs.get("changed") == "true", result.stdout + result.stderr
        assert len(hub.matching("/oauth/token")) == 1
        assert not hub.matching("whoami|repos/create")

    def test_a_repo_that_does_not_trust_the_workflow(self, publish):
        result = publish()
        assert result.returncode == 1
        assert re.search("HTTP 400.*list this workflow as a trusted publisher", result.stdout)

    def test_a_workflow_without_the_permission(self, publish, monkeypatch):
        monkeypatch.delenv("ACTIONS_ID_TOKEN_REQUEST_URL")
        assert "permissions: id-token: write" in publish().stdout
        result = cli("convert", "lab/model", "--to", "fp8")
        assert result.stderr.startswith("Error: Signing in with OIDC failed.")


@pytest.mark.network
def test_shell_characters_stay_text(upstream, action):
    hostile = "$(touch hit) `touch hit`; ' \" | & > * \\ --help"
    done = action(source="lab/model", to="fp16", output=hostile, keep="*.0.*\r\n\r\n*.1.*\n")
    assert done.outputs["path"] == str(Path(hostile).absolute())
    assert json.loads(contents(hostile)["hubconv.json"])["outputs"][0]["options"]["keep"] == [
        "*.0.*",
        "*.1.*",
    ]
    failed = action(source=f"{hostile}\n::set-output name=url::x\n<b>", to="fp8")
    assert (failed.returncode, failed.outputs) == (1, {})
    assert [line[:9] for line in failed.stdout.splitlines()] == ["::error::"]
    assert "<b>" not in failed.summary
    assert not Path("hit").exists()
    assert action(to="fp8").returncode == 2


@pytest.mark.network
def test_it_runs_each_entry_of_a_batch_matrix(hub, upstream, action):
    write(
        "jobs.yaml",
        "defaults: {source: lab/model, push: yes}\n"
        "jobs: [{to: fp8}, {to: fp16, private: true, max-shard-size: 9kB}]",
    )
    for entry in json.loads(cli("batch", "jobs.yaml", "--matrix").stdout)["include"]:
        assert action(job=json.dumps(entry, indent=2), token=ALICE).returncode == 0
    assert [hub.repos[f"alice/model-{to}"].private for to in ("FP8", "FP16")] == [False, True]
    assert "model.safetensors.index.json" in hub.repos["alice/model-FP16"].files


@pytest.mark.parametrize(
    "linter", [["actionlint"], ["zizmor", "--offline", ".github"]], ids=lambda words: words[0]
)
def test_workflows_pass(linter):
    result = subprocess.run([program(linter[0]), *linter[1:]], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
