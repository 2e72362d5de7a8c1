"""Every entry of the tables has a case, and what a table lacks is refused.

These cases come from the tables, so a new entry gets one. The outside judges are in the tests of each loader.
"""

import ast
import inspect
import json
import shlex
from pathlib import Path

import pytest
import typer

import hubconv
from hubconv.cli import app
from hubconv.job.request import Request
from hubconv_core.loaders.base import loader_named
from hubconv_core.tables.loaders import LOADERS
from hubconv_core.tables.option import Kind, options_of
from hubconv_core.tables.options import CONVERT_GROUPS, PublishingOptions, Recipe, SourceOptions
from hubconv_core.tables.schemes import ONLY_FOR_LLAMA_CPP, SCHEMES
from hubconv_core.tables.targets import TARGETS
from tests.released import sources
from tests.support.files import failing, refused, write
from tests.support.gguf_models import imatrix_for, small_llama
from tests.support.programs import ROOT

# The options with which each loader takes a model of its own kind. Any other gets the denoiser.
MODELS = {
    "transformers": {"source": "wide"},
    "llama.cpp": {"source": "wide"},
    "vllm": {"source": "wide"},
    "mlx": {"source": "wide"},
    "diffusers": {"source": "flux"},
    "modelopt": {"source": "small", "calibration": sources.FROZEN / "calibration.safetensors"},
}
PAIRS = [(loader, target) for loader in LOADERS for target in TARGETS]
READ_PAIRS = [(loader, target) for loader, target in PAIRS if target in loader_named(loader).writers]
SAMPLE_VALUES = {
    Kind.TEXT: "text",
    Kind.PLACE: "lab/place",
    Kind.GIVEN_FILE: "hf://lab/data/file",
    Kind.LOCAL_PATH: "a folder",
    Kind.TEXTS: ["*.a", "*.b"],
    Kind.PLACES: ["lab/one:0.5", "lab/two"],
    Kind.FLAG: True,
    Kind.SWITCH: False,
    Kind.COUNT: 3,
    Kind.SIZE: "2GB",
    Kind.DURATION: "2m",
}
# For the options whose text must have a certain form.
FORMED_VALUES = {
    "fit": ["1GB", "4.5bpw"],
    "to": ["fp8", "bf16"],
    "for": "comfyui",
    "tensor-type": ["*.a=Q8_0"],
    "group-size": 64,
    "repo": "me/model",
}


def model_for(loader):
    options = MODELS.get(loader, {"source": "dit"})
    sources.build(options["source"])
    return {**options, "loader": loader}


@pytest.mark.parametrize(("loader", "target"), READ_PAIRS)
def test_each_pair_converts_verifies_and_has_a_card(loader, target):
    options = model_for(loader)
    mix = TARGETS[target].mix
    if mix and mix.base in ONLY_FOR_LLAMA_CPP:
        # They need experts or an importance matrix.
        options["source"] = small_llama("tiny.gguf", experts=2)
        options["imatrix"] = imatrix_for("tiny.gguf", "imatrix.gguf")
    (output,) = hubconv.convert(to=target, output="out", **options).outputs
    assert (output.loader, output.target) == (loader, target)
    result = hubconv.verify("out", options["source"])
    assert (result.problems, result.compared) == ([], True)
    assert f"--to {target} --for {loader}" in Path("out/README.md").read_text()


@pytest.mark.parametrize("loader", LOADERS)
def test_every_other_pair_is_refused(loader):
    source = model_for(loader)["source"]
    for target in TARGETS.keys() - loader_named(loader).writers.keys():
        with failing(f"Cannot write .* for {loader}: .*works with --for"):
            hubconv.convert(source, target, loader=loader, dry_run=True)


def test_every_target_has_a_loader_and_every_scheme_a_target():
    assert {target for _, target in READ_PAIRS} == TARGETS.keys()
    assert {target.scheme for target in TARGETS.values()} >= set(SCHEMES.values())
    assert all(loader_named(loader).writers.keys() <= TARGETS.keys() for loader in LOADERS)


@pytest.mark.parametrize("key", ["target", "loader"])
def test_a_receipt_from_a_version_with_more_entries_is_refused(key):
    hubconv.convert(sources.build("small"), "fp8", output="out")
    receipt = json.loads(Path("out/hubconv.json").read_text())
    receipt["outputs"][0][key] = "newer"
    write("out/hubconv.json", receipt)
    with failing("newer.*Upgrade hubconv"):
        hubconv.verify("out", "small")


@pytest.mark.parametrize(
    ("function", "groups"),
    [
        (hubconv.convert, CONVERT_GROUPS),
        (hubconv.inspect, [SourceOptions]),
        (hubconv.push, [PublishingOptions]),
    ],
    ids=["convert", "inspect", "push"],
)
def test_the_api_has_each_option_with_its_default(function, groups):
    parameters = inspect.signature(function).parameters
    for option in options_of(*groups):
        if option.is_required or option.is_positional:
            assert parameters[option.argument].default is inspect.Parameter.empty
        elif function is not hubconv.push or option.name != "push":
            assert parameters[option.argument].default == option.default, option.name


@pytest.mark.parametrize("option", options_of(*CONVERT_GROUPS), ids=lambda option: option.name)
def test_each_option_survives_a_matrix_entry_and_a_command(option):
    target = next(name for name, target in TARGETS.items() if option.applies_to(target))
    value = FORMED_VALUES.get(option.name, SAMPLE_VALUES[option.kind])
    given = {"source": "lab/model", "to": target, "push": option.name != "pr", option.name: value}
    given |= {"fit": {"to": "gguf"}, "text": {"evaluate": True}, "device": {"evaluate": True}}.get(
        option.name, {}
    )
    request = Request.from_long_options(given)
    assert getattr(request, option.argument) != option.default
    assert Request.from_long_options(json.loads(json.dumps(request.as_long_options()))) == request
    _, _, *words = shlex.split(request.as_command())
    parsed = typer.main.get_command(app).commands["convert"].make_context("convert", words).params
    assert Request.of_arguments(parsed) == request


@pytest.mark.parametrize(
    "option", [each for each in options_of(Recipe) if each.concerns], ids=lambda each: each.name
)
def test_an_option_that_concerns_none_of_the_targets_is_refused(option):
    target = next(name for name, target in TARGETS.items() if not option.applies_to(target))
    value = FORMED_VALUES.get(option.name, SAMPLE_VALUES[option.kind])
    refused(
        f"--{option.name} is for .* add --to", to=target, kind=hubconv.UsageError, **{option.argument: value}
    )


def test_an_option_is_recorded_only_for_the_targets_that_it_concerns():
    result = hubconv.convert(sources.build("wide"), "gguf,fp8", tensor_type="*.ffn_up=q4_0", output="out")
    cards = [(output.path / "README.md").read_text() for output in result.outputs]
    assert ["--tensor-type" in card for card in cards] == [True, False]


def test_no_code_compares_the_name_of_a_loader_a_target_or_a_block_type():
    names = {*LOADERS, *TARGETS, *(scheme.dtype for scheme in SCHEMES.values() if scheme.fallback), "fp4"}
    found = set()
    for path in (path for folder in ("converters", "bot", "space") for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Compare | ast.MatchValue):
                constants = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
                found |= {(path.name, name) for name in constants & names}
    # There they are Python packages.
    assert found == {
        ("subjects.py", "diffusers"),
        ("subjects.py", "transformers"),
        ("asking.py", "transformers"),
    }
