"""Names as people guess them: what each means, and what is said about one that means nothing."""

import pytest

import hubconv
from hubconv.job.request import Request
from hubconv_core.loaders.base import loader_named
from hubconv_core.phrases import as_flag
from hubconv_core.tables.loaders import APPS, LOADERS
from hubconv_core.tables.spelling import squeezed
from hubconv_core.tables.target_spellings import aliases_of
from hubconv_core.tables.targets import TARGETS
from hubconv_core.tables.unwritten import UNWRITTEN
from tests.support.files import failing


def request(to="fp8", loader=None, **options):
    return Request.of(source="lab/model", to=to, loader=loader, **options)


def refusal(*arguments, **options):
    with pytest.raises(hubconv.UsageError) as caught:
        request(*arguments, **options)
    return caught.value.worded(as_flag)


@pytest.mark.parametrize(
    ("meant", "guesses"),
    {
        "gguf:q4_k_m": "q4_k_m|Q4_K_M|q4km|q4_k|gguf:q4_k|gguf-q4_k_m|GGUF: Q4-K-M|Q4_K_M.gguf|gguf:4bit",
        "gguf:q8_0": "gguf|gguf:|Q8_0|gguf:q8|gguf:int8",
        "gguf:f16": "gguf:fp16|gguf-float16|f16.gguf",
        "gguf:bf16": "gguf:bfloat16",
        "fp16": "f16|float16|half|FP-16",
        "bf16": "bfloat16",
        "fp8": "fp8-dynamic|FP8_DYNAMIC|fp8_e4m3fn|fp8\u2013dynamic",
        "fp8-block": "FP8_BLOCK",
        "w4a16": "int4|INT4|W4A16",
        "int8": "w8a16",
        "nvfp4": "fp4",
        "mlx:4bit": "mlx|mlx:4|mlx-4bit|MLX 4-bit|4bit-mlx|mlx:q4|mlx:int4",
        "mlx:6bit": "mlx:6|mlx_6bits",
    }.items(),
)
def test_a_guess_means_its_target(meant, guesses):
    assert {request(guess).to for guess in guesses.split("|")} == {(meant,)}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("gguf:q4_k_m,q8_0", "gguf:q4_k_m gguf:q8_0"),
        ("gguf:q8_0,f16", "gguf:q8_0 gguf:f16"),
        (["gguf:q8_0", "f32"], "gguf:q8_0 gguf:f32"),
        ("f16, Q4_K_M,", "gguf:f16 gguf:q4_k_m"),
        ("mlx:4bit,8bit,6", "mlx:4bit mlx:8bit mlx:6bit"),
        ("gguf:q8_0,bf16,fp16", "gguf:q8_0 bf16 fp16"),
        ("gguf:q8_0,bfloat16", "gguf:q8_0 bf16"),
        ("q8_0,fp8,f16", "gguf:q8_0 fp8 fp16"),
        ("mlx:8bit,int4", "mlx:8bit w4a16"),
        ("q4km\ngguf:q4_k_m", "gguf:q4_k_m"),
    ],
)
def test_a_prefix_carries_along_its_list_but_changes_no_targets_own_name(given, meant):
    assert request(given).to == tuple(meant.split())


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (("f16", "ollama"), ("gguf:f16", "llama.cpp")),
        (("q4", "LlamaCpp"), ("gguf:q4_k_m", "llama.cpp")),
        (("q8_0", "llama-cpp"), ("gguf:q8_0", "llama.cpp")),
        (("int4", "mlx-lm"), ("mlx:4bit", "mlx")),
        (("8bit", "mlx_vlm"), ("mlx:8bit", "mlx")),
        (("4bit", "SGLang"), ("w4a16", "vllm")),
        (("f16", "comfy"), ("fp16", "comfyui")),
        (("int4", "hf"), ("w4a16", "transformers")),
        (("q4_k_m", "lm-studio"), ("gguf:q4_k_m", "llama.cpp")),
        (("mlx", "LM Studio"), ("mlx:4bit", "mlx")),
    ],
    ids=str,
)
def test_a_guess_follows_the_loader(given, meant):
    found = request(*given)
    assert (*found.to, found.loader) == meant


def test_a_guess_follows_the_output_file():
    assert request("f16", output="model.GGUF").to == ("gguf:f16",)


def test_no_spelling_is_taken_twice_and_own_names_keep_their_meaning_with_every_loader():
    for entries in (TARGETS, LOADERS | APPS):
        others = aliases_of if entries is TARGETS else lambda entry: entry.aliases
        keys = [squeezed(each) for name, entry in entries.items() for each in (name, *others(entry))]
        assert len(set(keys)) == len(keys)
    for loader in (*LOADERS, *APPS):
        assert request(list(TARGETS), loader).to == tuple(TARGETS)


def test_all_that_is_recommended_can_be_written():
    for name, entry in LOADERS.items():
        assert {*entry.picks, *sum(entry.by_bits.values(), ())} <= loader_named(name).writers.keys()
        assert all(TARGETS[each].bits == bits for bits, names in entry.by_bits.items() for each in names)
    assert {each.nearest for each in UNWRITTEN} <= TARGETS.keys()


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        (("4bit",), "--to w4a16 for vLLM, --to gguf:q4_k_m for llama.cpp, or --to mlx:4bit for MLX."),
        (("q6",), "Use --to gguf:q6_k for llama.cpp, or --to mlx:6bit for MLX."),
        (("4bit", "lmstudio"), "Use --to gguf:q4_k_m for llama.cpp, or --to mlx:4bit for MLX."),
        (("8bit", "vllm"), "Use --to fp8 or --to w8a8 for vLLM."),
        (("3bit", "vllm"), "The nearest for vLLM is --to w4a16."),
        (("awq",), "does not write AWQ. The nearest is --to w4a16: "),
        (("W4A16-GPTQ",), "does not write GPTQ. The nearest is --to w4a16: "),
        (("GPTQ-Int8",), "The nearest is --to int8"),
        (("bnb",), "The nearest is --to w4a16: "),
        (("nf4", "mlx"), "The nearest for MLX is --to mlx:4bit."),
        (("exl2",), "The nearest is --to gguf:q4_k_m: "),
        (("onnx",), "--onnx-dir"),
        (("IQ1_S",), "The nearest is --to gguf:iq2_xxs: "),
        (("UD-IQ3_XXS",), "Did you mean --to gguf:iq3_xxs?"),
        (("mlx:mxfp4",), "does not write MXFP4 outside GGUF. The nearest for MLX is --to mlx:4bit."),
        (("gguf:fp8",), "The nearest for llama.cpp is --to gguf:q8_0."),
        (("mlx:7bit",), "The nearest for MLX is --to mlx:8bit."),
        (("UD-Q5_K_XL",), "Did you mean --to gguf:q5_k_m?"),
        (("pf8",), "Did you mean --to fp8?"),
        (("w4a61",), "Did you mean --to w4a16?"),
        (("W4A16-G64",), "Use --to w4a16 with --group-size 64."),
        (("vllm:fp8",), "Use --to fp8 with --for vllm."),
        (("fp8 bf16",), "--to fp8,bf16."),
        (("ollama",), "--for llama.cpp. The usual choice is --to gguf:q4_k_m"),
        (("banana",), "The usual choice is --to fp8 for vLLM"),
        (("fp8", "vlm"), "Did you mean --for vllm?"),
        (("fp8", "gguf"), "It is a format: use --to gguf:q8_0"),
        (("fp8", "TensorRT-LLM"), "The nearest is --for modelopt"),
        (("fp8", "banana"), "Leave it out to follow the source"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, tuple) else "",
)
def test_any_other_name_is_refused_with_the_nearest_and_no_long_list(given, advice):
    message = refusal(*given)
    assert advice in message
    assert len(message) < 260


@pytest.mark.parametrize("name", ["\x1b[2J{}--push", "../fp8", "fp8\0", "fp8" * 333, "q4" + "9" * 900, ":"])
def test_a_hostile_name_stays_short_text(name):
    for message in (refusal(name), refusal("fp8", name)):
        assert message.isprintable()
        assert len(message) < 300


def test_a_huge_list_is_refused():
    assert "over 1,000 names" in refusal(["fp8," * 250] * 1000)


def test_a_calibration_and_weights_only_contradict_each_other():
    assert "Leave one of them out" in refusal(calibration="file", weights_only=True)


@pytest.mark.parametrize("size", [100, 256, 0, "-1"])
def test_a_wrong_group_size_is_refused_before_the_source_is_opened(size):
    with failing("--group-size must be 32, 64 or 128", hubconv.UsageError):
        hubconv.convert("./nowhere", "w4a16", group_size=size)
