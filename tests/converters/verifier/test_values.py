"""`verify` tells rounding from damage, also when the receipt's hashes and error were made to match."""

import shutil
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import hubconv
from hubconv_core.tables.targets import TARGETS
from tests.released import sources
from tests.support.files import llama_folder, load_all, save, write
from tests.support.llama_cpp import last_logits, save_model, tensors_of, types_of
from tests.support.tampering import awkward_rows, convert, edit_json, problems_after_rehashing

WEIGHT = "model.layers.0.mlp.up_proj.weight"
GGUF_WEIGHT = "blk.0.ffn_up.weight"
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
QUANTIZERS = [name for name in TARGETS if name.startswith("gguf:q")] + ["fp8", "int8", "nvfp4", "mxfp8"]


def write_importance(columns):
    name = GGUF_WEIGHT.encode()
    head = struct.pack("<II", 1, len(name)) + name + struct.pack("<II", 1, len(columns))
    return write("imatrix.dat", head + np.asarray(columns, "<f4").tobytes())


def blocks_in(path):
    """The tensor's blocks, one to a row. Changing them changes the file."""
    tensor = next(each for each in gguf.GGUFReader(path, "r+").tensors if each.name == GGUF_WEIGHT)
    return tensor.data.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1])


@pytest.mark.parametrize(
    ("to", "scale"), [("fp8", 1000), ("fp8", 1), ("int8", 1000), ("nvfp4", 448), ("nvfp4", 0), ("mxfp8", 150)]
)
def test_zeros_under_any_scale(to, scale):
    llama_folder("source")
    path = convert(to)
    tensors = {name: tensor.clone() for name, tensor in load_all("out").items()}
    tensors.get(f"{WEIGHT}_packed", tensors.get(WEIGHT)).view(torch.uint8).zero_()
    scales = tensors[f"{WEIGHT}_scale"]
    tensors[f"{WEIGHT}_scale"] = torch.full(scales.shape, scale).to(scales.dtype)
    if to == "nvfp4":
        tensors[f"{WEIGHT}_global_scale"].fill_(1)
    save(path, tensors)
    assert f"Tensor {WEIGHT} in model.safetensors differs" in problems_after_rehashing()


@pytest.mark.parametrize("is_weighted", [False, True], ids=["plain", "imatrix"])
@pytest.mark.parametrize(
    ("to", "scale_bytes"),
    [("q2_k", slice(80, 84)), ("q3_k_s", slice(108, 110)), ("q4_k_s", slice(0, 4)), ("q4_0", slice(0, 2))],
    ids=range(4),
)
def test_a_gguf_tensor_times_three_quarters(to, scale_bytes, is_weighted):
    save_model("source", "llama", **WIDE)
    options = {"imatrix": write_importance(np.arange(1, 257))} if is_weighted else {}
    blocks = blocks_in(convert(f"gguf:{to}", **options))
    scales = blocks[:, scale_bytes].copy().view(np.float16)
    blocks[:, scale_bytes] = (scales * np.float16(0.75)).view(np.uint8)
    assert f"Tensor {GGUF_WEIGHT}" in problems_after_rehashing()


@pytest.mark.parametrize("through", ["scales", "codes"])
def test_most_values_zeroed_under_an_importance_matrix(through):
    save_model("source", "llama", **WIDE)
    path = convert("gguf:q3_k_s", imatrix=write_importance(np.arange(1, 257)))
    blocks = blocks_in(path)
    chosen = np.arange(len(blocks)) % 5 > 0
    if through == "scales":
        blocks[chosen, 108:] = 0
    else:
        blocks[chosen, :32] = 0xFF
        blocks[chosen, 32:96] = 0
    tensor = tensors_of(path)[GGUF_WEIGHT]
    assert np.mean(gguf.dequantize(tensor.data, tensor.tensor_type) == 0) >= 0.8
    assert f"Tensor {GGUF_WEIGHT}" in problems_after_rehashing()


@pytest.mark.parametrize("to", QUANTIZERS)
def test_correct_outputs_of_awkward_weights_pass(to):
    generator = np.random.default_rng(0)
    save_model("source", "llama", **WIDE)
    save("source/model.safetensors", load_all("source") | {WEIGHT: awkward_rows(generator)})
    convert(to)
    if to.startswith("gguf"):
        importance = 10.0 ** generator.uniform(-2, 2, 256)
        importance[::37] = 1e-4
        convert(to, imatrix=write_importance(importance))
        assert "not compared with the importance matrix" in hubconv.verify("out", "source").not_compared[0]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda config: config.pop("quantization_config"), "has no quantization_config"),
        (lambda config: config["quantization_config"]["ignore"].append("re:.*up_proj"), "does not fit"),
        (lambda config: config["quantization_config"].update(format="int-quantized"), "does not fit"),
        (lambda config: config["rope_parameters"].update(rope_theta=5e5), "in rope_parameters.rope_theta"),
    ],
    ids=range(4),
)
def test_a_wrong_config(change, expected):
    save_model("source", "llama")
    convert("fp8")
    edit_json("out/config.json", change)
    assert expected in problems_after_rehashing()


def test_a_wrong_tokenizer_or_index():
    llama_folder("source")
    convert("fp8", max_shard_size=9000)
    write("out/tokenizer.json", "[]")
    edit_json("out/model.safetensors.index.json", lambda index: index["weight_map"].pop(WEIGHT))
    problems = problems_after_rehashing()
    assert "tokenizer.json differs from the source's" in problems
    assert "does not list each tensor" in problems


@pytest.mark.parametrize("key", ["llama.rope.freq_base", "tokenizer.ggml.eos_token_id"])
def test_a_wrong_gguf_key(key):
    save_model("source", "llama")
    gguf.GGUFReader(convert("gguf:q8_0"), "r+").fields[key].parts[-1][0] = 500
    assert f"differs from the source in its keys {key}." in problems_after_rehashing()


def test_a_family_file_travels_in_the_receipt():
    family = shutil.copy(sources.FROZEN / "family.toml", "my.toml")
    hubconv.convert(sources.build("unknown"), "comfy", family=family, output="out")
    Path(family).unlink()
    result = hubconv.verify("out", "unknown")
    assert (result.problems, result.compared) == ([], True)


def test_a_released_receipt_asks_for_its_family_file(hub):
    sources.add_to_hub(hub, "unknown")
    output = sources.FROZEN / "outputs/family"
    without = hubconv.verify(output)
    assert (without.ok, without.compared) == (True, False)
    assert without.not_compared[0].endswith("Give it with --family.")
    given = hubconv.verify(output, family=sources.FROZEN / "family.toml")
    assert (given.ok, given.compared, given.not_compared) == (True, True, [])


def test_the_reported_gguf_error_is_that_of_the_quantized_tensors():
    save_model("source", "llama", initializer_range=0.02).to(torch.bfloat16).save_pretrained("source")
    exact = {name: np.array(tensor.data) for name, tensor in tensors_of(convert("gguf:f32")).items()}
    (output,) = hubconv.convert("source", "gguf:q4_0", output="q4").outputs
    quantized = [t for t in tensors_of("q4/source-Q4_0.gguf").values() if t.tensor_type.name.startswith("Q")]
    noise = sum(np.sum((gguf.dequantize(t.data, t.tensor_type) - exact[t.name]) ** 2) for t in quantized)
    signal = sum(np.sum(exact[tensor.name] ** 2) for tensor in quantized)
    assert output.error.relative == pytest.approx(np.sqrt(noise / signal), rel=0.01)


@pytest.mark.parametrize(
    ("dtype", "stored"), [(torch.bfloat16, "BF16"), (torch.float16, "F16"), (torch.float32, "F32")]
)
def test_keep_leaves_a_gguf_tensor_in_its_own_type_and_llama_cpp_runs_it(dtype, stored):
    save_model("source", "llama").to(dtype).save_pretrained("source")
    expected, _ = last_logits(convert("gguf:f32"), "hello")
    path = convert("gguf:q4_0", keep=["blk.*", "token_embd", "output"])
    types = types_of(path)
    assert (types[GGUF_WEIGHT], types["blk.0.ffn_norm.weight"]) == (stored, "F32")
    assert torch.allclose(last_logits(path, "hello")[0], expected, atol=0.05)
