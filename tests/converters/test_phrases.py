"""An error names options as data, and each front end words them in its own terms."""

import ast
import pickle
import re

import pytest
import typer

import hubconv
from hubconv.cli import app
from hubconv_core.phrases import Phrase, Setting, as_argument, as_flag, as_key
from hubconv_space.wording import as_field, error_as_json, error_from_json
from tests.support.files import cli, llama_folder, write
from tests.support.programs import ROOT

SOURCES = [path for folder in ("converters", "bot", "space") for path in (ROOT / folder).rglob("*.py")]
ERROR_CLASSES = ("HubconvError", "UsageError", "InvalidFile")
# Only the command line has these, so there is nothing to word.
COMMAND_LINE_ONLY = {"verbose", "matrix", "ray", "port"}


def literal_arguments(*functions):
    """Yields the literal text of each argument in the source's calls of these functions."""
    for path in SOURCES:
        for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] in functions:
                for argument in call.args:
                    pieces = argument.values if isinstance(argument, ast.JoinedStr) else [argument]
                    texts = [piece.value for piece in pieces if isinstance(piece, ast.Constant)]
                    yield " ".join(text for text in texts if isinstance(text, str))


def flags_in(texts):
    outside_commands = (re.sub(r"`[^`]*`", "", text) for text in texts)
    return {name for text in outside_commands for name in re.findall(r"--([a-z][a-z-]*)", text)}


def test_every_option_that_a_message_names_exists():
    commands = typer.main.get_command(app).commands.values()
    real = {flag.removeprefix("--") for each in commands for option in each.params for flag in option.opts}
    named = flags_in(literal_arguments("Phrase"))
    assert len(named) > 20
    assert named - real == {"token"}


def test_no_error_has_a_flag_in_plain_text():
    assert flags_in(literal_arguments(*ERROR_CLASSES)) <= COMMAND_LINE_ONLY


@pytest.mark.parametrize(
    ("wording", "expected"),
    [
        (as_flag, "Use --for comfyui, --keep '*.a b' or --max-shard-size."),
        (as_argument, 'Use `loader="comfyui"`, `keep="*.a b"` or `max_shard_size`.'),
        (as_key, "Use `for: comfyui`, `keep: *.a b` or `max-shard-size`."),
        (
            as_field,
            "Use “ComfyUI”, “Keep in full precision: *.a b” or “Largest shard”.",
        ),
    ],
)
def test_each_front_ends_wording(wording, expected):
    assert Phrase("Use --for=comfyui, --keep={} or --max-shard-size.", "*.a b").worded(wording) == expected


def test_a_strangers_text_and_a_quoted_command_name_no_option():
    phrase = Phrase("{} is wrong. Run `hubconv inspect --tensors`, or use --exclude.", "--overwrite {}")
    assert phrase.settings == [Setting("exclude")]
    assert phrase.worded(as_argument).startswith("--overwrite {} is wrong. Run `hubconv inspect --tensors`")


def test_one_refusal_through_the_api_the_command_line_a_batch_and_the_space():
    with pytest.raises(hubconv.HubconvError) as caught:
        hubconv.convert(llama_folder("source"), "fp8-e5m2")
    error = caught.value
    assert [remedy.settings for remedy in error.remedies] == [[Setting("for", "native")]]
    assert str(error).endswith('It works with `loader="native"`.')
    assert "It works with --for native." in cli("convert", "source", "--to", "fp8-e5m2").stderr
    jobs = write("jobs.yaml", "jobs:\n  - {source: source, to: fp8-e5m2}\n")
    assert "It works with `for: native`." in cli("batch", jobs).stdout
    assert error_from_json(error_as_json(error)).worded(as_field).endswith("It works with “Its own code”.")


def test_an_error_keeps_its_remedies_between_processes():
    error = hubconv.UsageError("It exists.", Phrase("Pass --overwrite."))
    assert pickle.loads(pickle.dumps(error)).worded(as_flag) == "It exists. Pass --overwrite."
