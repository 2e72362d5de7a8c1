"""`gguf:ladder`, `{name}` and `org/repo:Q8_0`: what a publisher of many GGUF files types."""

import json
from pathlib import Path

import pytest

import hubconv
from hubconv import UsageError
from hubconv.batch.jobs_file import read_jobs
from hubconv.cli.inspection import inspection_report
from hubconv.hub.address import parse_address
from hubconv.job.request import Request
from hubconv_core.tables.ladder import NEED_IMATRIX, RUNGS
from tests.hub import ALICE
from tests.released import sources
from tests.support.cards import language_model
from tests.support.files import cli, contents, failing, refused, write
from tests.support.llama_cpp import types_of

pytestmark = pytest.mark.usefixtures("scratch")
PROJECTIONS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def planned(source, to="gguf:ladder", **options):
    outputs = hubconv.convert(source, to, dry_run=True, **options).outputs
    return [output.target for output in outputs], " ".join(note for each in outputs for note in each.notes)


def test_it_reads_once_and_writes_what_each_type_would(hub):
    repo = sources.add_to_hub(hub, "wide")
    outputs = hubconv.convert("lab/wide", "gguf:ladder", output="out").outputs
    assert hub.bytes_served("GET /cdn/") < 1.1 * len(repo.files["model.safetensors"])
    assert len(hub.matching("GET .*generation_config")) < len(outputs) / 2
    hubconv.convert("lab/wide", "gguf:q3_k_m", output="alone")
    assert contents("out")["wide-Q3_K_M.gguf"] == contents("alone")["wide-Q3_K_M.gguf"]
    assert {"gguf:q8_0", "gguf:q6_k", "gguf:q4_k_m", "gguf:q2_k"} < {output.target for output in outputs}
    inspection = hubconv.inspect("lab/wide")
    (ladder,) = (group.ladder for group in inspection.groups if group.loader == "llama.cpp")
    assert ladder.targets == [output.target for output in outputs]
    assert ladder.bytes == sum(output.weight_bytes for output in outputs)
    assert "gguf:ladder" in "".join(inspection_report(inspection))


def test_it_skips_exactly_the_types_whose_tensors_repeat():
    source = language_model("llama-lm")
    usual = [target.name for target in RUNGS if target.name not in NEED_IMATRIX]
    outputs = hubconv.convert(source, usual, output="all").outputs
    types = {each.target: str(types_of(each.path / each.files[0].path)) for each in outputs}
    kept, notes = planned(source)
    assert sorted(types[name] for name in kept) == sorted(set(types.values()))
    assert {"gguf:q8_0", "gguf:q4_k_m", "gguf:q4_0"} <= set(kept)
    assert "skips gguf:q6_k. The tensors would be the same as those of gguf:q8_0" in notes
    assert all(name in notes for name in usual if name not in kept)
    # A type that was asked for by name is written.
    kept, _ = planned(source, "gguf:ladder,q6_k")
    assert "gguf:q6_k" in kept and "gguf:q8_0" not in kept


def test_the_smallest_rungs_come_with_an_importance_matrix():
    sources.write_imatrix("imatrix.dat", {f"blk.0.{name}.weight": 256 for name in PROJECTIONS})
    kept, notes = planned(language_model())
    assert NEED_IMATRIX.isdisjoint(kept) and "need --imatrix" in notes
    assert {"gguf:iq4_xs", "gguf:iq2_m", "gguf:iq2_xxs"} < set(planned("wide", imatrix="imatrix.dat")[0])


@pytest.mark.parametrize("loader", ["comfyui", "diffusers"])
def test_a_denoiser_gets_the_rungs_that_its_loader_reads(loader):
    outputs = hubconv.convert(sources.build("dit"), "gguf:ladder", loader=loader, dry_run=True).outputs
    assert {output.loader for output in outputs} == {loader} and len(outputs) > 5


def test_no_rung_is_larger_than_a_quantized_source():
    hubconv.convert(language_model(), "gguf:q4_k_m", output="first")
    kept, notes = planned("first:Q4_K_M")
    assert "gguf:q8_0" not in kept and "gguf:q3_k_m" in kept and "already quantized, and smaller" in notes


@pytest.mark.parametrize(
    ("typed", "to"),
    [
        ("GGUF:Ladder", ("gguf:ladder",)),
        ("ladder", ("gguf:ladder",)),
        ("mxfp4,Q8_0", ("gguf:mxfp4", "gguf:q8_0")),
        ("fp8, gguf-ladder,f16", ("fp8", "gguf:ladder", "gguf:f16")),
        ("IQ4_XS,MXFP4_MOE,iq3m", ("gguf:iq4_xs", "gguf:mxfp4", "gguf:iq3_m")),
    ],
)
def test_its_spellings(typed, to):
    assert Request.of(source="a/b", to=typed).to == to


def test_mxfp4_alone_does_not_say_that_gguf_is_meant():
    refused("outside GGUF.*For GGUF, use --to gguf:mxfp4", "a/b", "MXFP4", UsageError)
    assert Request.of(source="a/b", to="MXFP4", loader="ollama").to == ("gguf:mxfp4",)


def test_it_goes_beside_other_targets_and_not_into_one_file():
    outputs = hubconv.convert(language_model(), "fp8,gguf:ladder,q8_0", output="out", dry_run=True).outputs
    assert [(each.target, each.path.name) for each in outputs[:2]] == [("fp8", "fp8"), ("gguf:q8_0", "gguf")]
    assert len({each.target for each in outputs}) == len(outputs)
    refused("do not fit in one file", "wide", "gguf:ladder", UsageError, output="one.gguf")
    refused("Did you mean --to gguf:ladder", "wide", "gguf:lader", UsageError)


def test_a_jobs_file_names_each_repo_and_folder_after_its_model(hub, monkeypatch):
    for name in ("wide", "small"):
        sources.add_to_hub(hub, name)
    monkeypatch.setenv("HF_TOKEN", ALICE)
    defaults = "defaults:\n  to: gguf:ladder\n  push: true\n  repo: acme/{name}-GGUF\n  output: out/{Name}\n"
    jobs = write("jobs.yaml", f"{defaults}  overwrite: true\njobs: [lab/wide, lab/small]")
    result = cli("batch", jobs, "--json")
    assert [job["to"] for job in json.loads(result.stdout)["jobs"]] == [["gguf:ladder"]] * 2, result.stderr
    for name in ("wide", "small"):
        assert (
            hub.repos[f"acme/{name}-GGUF"].files[f"{name}-Q8_0.gguf"]
            == contents(f"out/{name}")[f"{name}-Q8_0.gguf"]
        )
    assert hubconv.push("out/wide", repo="my-{name}", token=ALICE).outputs[0].url.endswith("/alice/my-wide")
    again = hubconv.convert("acme/wide-GGUF:Q8_0", "q4_0", push=True, repo="alice/{name}-GGUF", dry_run=True)
    assert again.outputs[0].url.endswith("/alice/wide-GGUF")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("repo: acme/{model}-GGUF", "placeholder {model}.*only one is {name}"),
        ("output: out/{target}", "placeholder {target}"),
        ("repo: {name}-GGUF", "quote .*{name}"),
        ("repo: acme/x:Q8_0", "not a valid repo ID"),
    ],
)
def test_a_wrong_placeholder_is_named(line, message):
    with failing(message, UsageError):
        read_jobs(write("jobs.yaml", f"jobs:\n- source: a/b\n  to: gguf\n  push: true\n  {line}\n"))


@pytest.fixture
def published(hub):
    hubconv.convert(language_model(), "gguf:q8_0", output="whole")
    hubconv.convert("wide", "gguf:q8_0", output="split", max_shard_size="300kB")
    names = ["m-Q4_K_M", "m-UD-Q4_K_M", "m-UD-Q4_K_XL", "m.i1-IQ2_M", "m-BF16", "a-Q5_0", "b-Q5_0", "Q6_K/m"]
    names += ["mmproj-m-F16", "mmproj-m-Q8_0", "imatrix_m"]
    files = {f"{name}.gguf": contents("whole")["wide-Q8_0.gguf"] for name in names}
    files |= {f"Q8_0/{name}": data for name, data in contents("split").items() if name.endswith(".gguf")}
    return hub.add("org/m-GGUF", files)


def test_a_tag_chooses_the_file(published):
    for source, file in {
        "org/m-GGUF:Q4_K_M": "m-Q4_K_M.gguf",
        "hf.co/org/m-GGUF:q4_k": "m-Q4_K_M.gguf",
        "https://huggingface.co/org/m-GGUF:latest": "m-Q4_K_M.gguf",
        "hf://org/m-GGUF:ud-q4_k_m": "m-UD-Q4_K_M.gguf",
        "org/m-GGUF@main:Q4_K_XL": "m-UD-Q4_K_XL.gguf",
        "org/m-GGUF:iq2_m@main": "m.i1-IQ2_M.gguf",
        "org/m-GGUF:i1-IQ2_M": "m.i1-IQ2_M.gguf",
        "org/m-GGUF:a-Q5_0.gguf": "a-Q5_0.gguf",
        "org/m-GGUF:Q6_K": "Q6_K/m.gguf",
    }.items():
        assert hubconv.convert(source, "gguf:q4_0", dry_run=True).source.file == file
    hubconv.convert("org/m-GGUF:q8_0", "gguf:q8_0", output="out")
    assert types_of("out/wide-Q8_0.gguf") == types_of("whole/wide-Q8_0.gguf")
    assert hubconv.verify("out").problems == []


def test_a_tag_that_chooses_no_one_file_says_what_there_is(published, hub):
    listed = "BF16, IQ2_M, Q4_K_M, Q5_0, Q6_K, Q8_0, UD-Q4_K_M, UD-Q4_K_XL"
    refused(f"no GGUF of type 'F16'. It has: {listed}\\.", "org/m-GGUF:F16")
    refused("no GGUF of type", "org/m-GGUF:imatrix_m")
    refused("several files.*a-Q5_0.gguf, b-Q5_0.gguf", "org/m-GGUF:Q5_0")
    refused("--file and --component do not apply", "org/m-GGUF:Q6_K", file="m-BF16.gguf")
    refused("has no model in GGUF.*--to", "wide:Q8_0")


def test_other_colons_are_no_tags():
    assert [parse_address(text) for text in ("C:\\models\\m", "C:/models/m", "C:m", "llama3:8b")] == [
        None
    ] * 4
    assert parse_address("hf://org/m/a:b.gguf").path == "a:b.gguf"
    language_model(folder="run:2")
    Path("run").mkdir()
    assert hubconv.convert("run:2", "gguf", dry_run=True).source.file is None
