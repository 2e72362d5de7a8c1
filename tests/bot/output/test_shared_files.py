"""A file that several outputs of one folder or repo list: the importance matrix, or a companion."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

import hubconv
from hubconv.job.request import Request
from hubconv_core.loaders.llama_cpp.gguf_writer import LlamaCppWriter
from hubconv_core.plan import PlannedFile
from tests.hub import ALICE
from tests.released import sources
from tests.support.files import contents, failing, write
from tests.support.importance import uneven, write_imatrix

REPO = "alice/wide-GGUF"
pytestmark = pytest.mark.usefixtures("scratch")


@pytest.fixture(autouse=True)
def _source(hub):
    sources.add_to_hub(hub, "wide")
    write_imatrix("imatrix.gguf", {"blk.0.attn_q": uneven(256)})


def convert(to, **options):
    options = {"imatrix": "imatrix.gguf", **options}
    if not options.get("push"):
        options.setdefault("output", "out")
    return hubconv.convert("lab/wide", to, token=ALICE, **options).outputs


def listing(receipt, path="imatrix.gguf"):
    outputs = json.loads(receipt)["outputs"]
    return [each["target"] for each in outputs if path in [file["path"] for file in each["files"]]]


def test_the_matrix_is_copied_for_the_types_that_it_guides():
    convert("gguf:q4_0,q8_0")
    (later,) = convert("gguf:q5_0")
    files = contents("out")
    assert files["imatrix.gguf"] == Path("imatrix.gguf").read_bytes()
    assert listing(files["hubconv.json"]) == ["gguf:q4_0", "gguf:q5_0"]
    assert not later.updated
    assert hubconv.verify("out").problems == []
    write("out/imatrix.gguf", files["imatrix.gguf"][:-1] + b"x")
    assert "imatrix.gguf does not have the SHA-256" in hubconv.verify("out").problems[0]


def test_it_stays_until_no_output_lists_it():
    convert("gguf:q4_0,q5_0")
    assert convert("gguf:q4_0", imatrix=None, overwrite=True)[0].deleted == []
    assert convert("gguf:q5_0", imatrix=None, overwrite=True)[0].deleted == ["imatrix.gguf"]


@pytest.mark.parametrize("push", [False, True])
def test_another_matrix_of_that_name_needs_overwrite(hub, push):
    convert("gguf:q4_0", push=push)
    write_imatrix("imatrix.gguf", {"blk.0.attn_q": uneven(256, seed=1)})
    with failing("another imatrix.gguf, for its gguf:q4_0.*--overwrite"):
        convert("gguf:q5_0", push=push)
    assert "imatrix.gguf" in convert("gguf:q5_0", push=push, overwrite=True)[0].replaced
    files = hub.repos[REPO].files if push else contents("out")
    assert listing(files["hubconv.json"]) == ["gguf:q5_0"]
    result = hubconv.verify(REPO if push else "out")
    assert (result.problems, result.files) == ([], 3)


def test_the_users_own_copy_is_not_in_the_way():
    convert("gguf:q8_0")
    Path("imatrix.gguf").rename("out/imatrix.gguf")
    assert not convert("gguf:q4_0", imatrix="out/imatrix.gguf")[0].updated


def test_it_is_uploaded_once_and_the_cards_command_uses_it(hub):
    convert("gguf:q4_0,q5_0", push=True)
    assert sum(b'"imatrix.gguf"' in call.body for call in hub.matching("/preupload/")) == 1
    files = hub.repos[REPO].files
    Path("imatrix.gguf").unlink()
    source, *words = shlex.split(re.findall(r"^hubconv convert (.*)", files["README.md"].decode(), re.M)[0])
    options = dict(zip(words[::2], words[1::2], strict=True))
    hubconv.convert(**vars(Request.from_long_options({"source": source, "output": "again", **options})))
    assert all(contents("again")[name] == files[name] for name in ("wide-Q4_0.gguf", "wide-Q5_0.gguf"))


def test_a_matrix_from_a_private_repo_is_not_published(hub):
    hub.add("alice/secret", {"imatrix.gguf": Path("imatrix.gguf").read_bytes()}, private=True)
    (output,) = convert("gguf:q4_0", imatrix="hf://alice/secret/imatrix.gguf", push=True)
    assert "imatrix.gguf" not in hub.repos[REPO].files
    assert "private or gated repo" in output.notes[-1]


@pytest.mark.parametrize(
    ("given", "copy"), [("wide-Q4_0.gguf", "imatrix.gguf"), ("my imatrix.gguf", "my-imatrix.gguf")]
)
def test_its_name_never_passes_for_a_model(given, copy):
    convert("gguf:q4_0", imatrix=Path("imatrix.gguf").rename(given))
    assert contents("out")[copy] == Path(given).read_bytes()
    assert hubconv.inspect("out").parts[0].path == "wide-Q4_0.gguf"


def test_a_companion_is_shared_with_no_word_from_the_writer(monkeypatch):
    package = LlamaCppWriter.package

    def with_companion(writer, assigned):
        output = package(writer, assigned)
        return replace(output, files=[*output.files, PlannedFile("mmproj.gguf", b"eyes", part="eyes")])

    monkeypatch.setattr(LlamaCppWriter, "package", with_companion)
    convert("gguf:q4_0,q5_0", imatrix=None)
    assert not convert("gguf:q8_0", imatrix=None)[0].updated
    assert convert("gguf:q4_0", imatrix=None, overwrite=True)[0].deleted == []
    assert len(listing(Path("out/hubconv.json").read_text(), "mmproj.gguf")) == 3
