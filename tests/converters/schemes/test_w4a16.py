"""W4A16, and NVFP4 under an importance matrix, judged by compressed-tensors' decoders and its own scales."""

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import NVFP4PackedCompressor, PackedQuantizationCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams

import hubconv
from hubconv_core.blob import Extent, MemoryBlob
from hubconv_core.encoder import Chunk, Deviation
from hubconv_core.formats.imatrix import Importance
from hubconv_core.schemes.microscaled import Dialect
from hubconv_core.schemes.nvfp4 import Nvfp4
from hubconv_core.schemes.w4a16 import W4A16Encoder
from hubconv_core.tensor import Reader, Tensor
from tests.support.files import failing, llama_folder, load_all, randn, relative_error, same_bytes, save
from tests.support.importance import write_imatrix

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
STORED_DTYPES = DTYPES | {
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
}
# Its rows are no whole number of the kernel's tiles, so tiles run over their ends.
SHAPE = (37, 384)


def tensor_of(values):
    blob = MemoryBlob("weight", values.contiguous().view(torch.uint8).flatten().numpy().data)
    (dtype,) = [name for name, each in DTYPES.items() if each == values.dtype]
    return Tensor("weight", dtype, tuple(values.shape), Extent(blob, 0, blob.size))


def encoded(encoder, weight):
    tensor = tensor_of(weight)
    peak = weight.abs().max().item()
    chunks = (Chunk(tensor, run, tensor.read(Reader(), run), peak) for run in tensor.chunks())
    pieces, deviations = zip(*map(encoder.encode, chunks), strict=True)
    stored = {
        spec.name: torch.from_numpy(np.concatenate(parts)).view(STORED_DTYPES[spec.dtype]).reshape(spec.shape)
        for parts, spec in zip(zip(*pieces, strict=True), encoder.specs(tensor), strict=True)
    }
    return stored, sum(deviations, Deviation())


def scheme_of(group_size):
    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.group_size = group_size
    return scheme


class Layer:
    def __init__(self, weight, group_size=64, *, searches=True, importance=None):
        if importance is not None:
            importance = Importance(tensor_of(importance))
        encoder = W4A16Encoder(group_size=group_size, searches=searches, importance=importance)
        self.stored, self.deviation = encoded(encoder, weight)
        self.scheme = scheme_of(group_size)
        self.scales = self.stored["weight_scale"]
        self.decoded = self.decoded_with(self.scales)
        self.codes = self.decoded_with(torch.ones(self.scales.shape))
        self.exact_scales = self.scales.double().repeat_interleave(group_size, 1)
        self.steps = weight.double() / self.exact_scales

    def decoded_with(self, scales):
        stored = self.stored | {"weight_scale": scales}
        return PackedQuantizationCompressor.decompress(stored, self.scheme)["weight"]


def decoded_nvfp4(weight, importance=None):
    encoder = Nvfp4(
        dialect=Dialect(label="test", is_compressed_tensors=True),
        searches=True,
        importance=None if importance is None else Importance(tensor_of(importance)),
    )
    stored, _ = encoded(encoder, weight)
    return NVFP4PackedCompressor.decompress(stored, preset_name_to_scheme("NVFP4A16", ["Linear"]))["weight"]


def decoded_w4a16(weight, importance=None):
    return Layer(weight, importance=importance).decoded


def gaussian(*shape, seed=0):
    return randn(*shape, dtype=torch.float32, seed=seed) * 20


def uneven_importance():
    return (2 * gaussian(SHAPE[1], seed=5)).exp()


def awkward(dtype):
    """Rows from below the dtype's least numbers up to its largest, and some that are not bell-shaped."""
    limits = torch.finfo(dtype)
    sizes = torch.logspace(np.log10(limits.tiny) - 4, np.log10(limits.max) - 1, SHAPE[0], dtype=torch.float64)
    weight = (gaussian(*SHAPE) * sizes[:, None]).to(dtype)
    weight[20] = 0
    weight[21] = 0.3
    weight[22] = -weight[22].abs()
    weight[23, 1:] = 0
    weight[24, ::64] *= 30
    weight[25, :2] = torch.tensor([limits.max, -limits.max])
    return weight


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_codes_are_the_nearest_for_the_scales_as_stored(dtype, group_size, monkeypatch):
    monkeypatch.setattr("hubconv_core.tensor.CHUNK_ELEMENTS", 5_000)
    weight = awkward(dtype)
    for options in ({"searches": False}, {}, {"importance": uneven_importance()}):
        layer = Layer(weight, group_size, **options)
        assert layer.stored["weight_shape"].tolist() == list(SHAPE)
        assert layer.scales.dtype == dtype
        assert (layer.scales > 0).all()
        assert layer.decoded.isfinite().all()
        assert (layer.codes - layer.steps.clamp(-8, 7)).abs().max() <= 0.50001
        assert layer.steps.min() >= -12.001
        assert layer.steps.max() <= 10.501
        error = (layer.codes * layer.exact_scales - weight.double()).norm() / weight.double().norm()
        assert layer.deviation.relative == pytest.approx(error.item(), rel=1e-4)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_without_the_search_the_scales_are_compressed_tensors_own(dtype):
    weight = randn(*SHAPE, dtype=dtype)
    groups = weight.unflatten(1, (-1, 128))
    expected, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme_of(128).weights)
    assert same_bytes(Layer(weight, 128, searches=False).scales, expected)


@pytest.mark.parametrize("group_size", [32, 128])
def test_the_search_errs_less_than_max_scaling(group_size):
    bell = gaussian(*SHAPE)
    samples = {
        "gaussian": (bell, 0.95),
        "heavy tails": (bell * (0.5 * gaussian(*SHAPE, seed=1)).exp(), 0.98),
        "uneven columns": (bell * gaussian(SHAPE[1], seed=2).exp(), 0.98),
        "one row": (gaussian(1, 8192), 0.96),
    }
    for name, (weight, most) in samples.items():
        searched, plain = (
            relative_error(Layer(weight, group_size, searches=searches).decoded, weight)
            for searches in (True, False)
        )
        assert searched < plain * most, name


def test_the_search_hardly_shrinks_the_weights():
    weight = gaussian(256, 1024)
    kept = (Layer(weight, 128).decoded * weight).sum() / weight.square().sum()
    # Least squares would lose the square of the relative error, which is a hundredth.
    assert kept.item() == pytest.approx(1, abs=0.004)


def test_small_columns_are_taken_for_important():
    weight = gaussian(256, 1024)
    # Only the other rows tell which columns are small.
    weight[64:, ::8] *= 0.1
    errors = (Layer(weight).decoded - weight)[:64].square()
    assert errors[:, ::8].mean() < 0.8 * errors[:, 1::8].mean()


@pytest.mark.parametrize("lowest", [-8, -7])
def test_weights_that_were_trained_in_4_bits_come_back_exactly(lowest):
    codes = torch.randint(-5, 6, SHAPE, generator=torch.Generator().manual_seed(0))
    codes[::2, ::32] = lowest
    codes[1::2, ::32] = 7
    scales = randn(SHAPE[0], SHAPE[1] // 32).abs()
    weight = codes * scales.float().repeat_interleave(32, 1)
    assert relative_error(Layer(weight, 32).decoded, weight) < 1e-6


def test_a_group_of_zeros_has_no_large_scale():
    # With int8 activations, vLLM rounds every scale to a 4,096th of the layer's largest.
    weight = randn(*SHAPE)
    weight[3, :64] = 0
    layer = Layer(weight)
    assert layer.scales[3, 0] == layer.scales.min()
    assert not layer.decoded[3, :64].any()


@pytest.mark.parametrize("decoded", [decoded_w4a16, decoded_nvfp4])
class TestImportance:
    weight = randn(*SHAPE)

    def cost(self, found, importance):
        return ((found.float() - self.weight.float()).square() * importance).sum().item()

    def test_it_lowers_the_error_of_the_columns_that_it_names(self, decoded, monkeypatch):
        monkeypatch.setattr("hubconv_core.tensor.CHUNK_ELEMENTS", 5_000)
        importance = uneven_importance()
        right, shifted, none = (
            self.cost(decoded(self.weight, each), importance)
            for each in (importance, importance.roll(64), None)
        )
        assert right < 0.7 * min(shifted, none)

    @pytest.mark.parametrize("factor", [2.0**-100, 2.0**100])
    def test_only_its_ratios_matter(self, decoded, factor):
        importance = uneven_importance()
        assert torch.equal(decoded(self.weight, importance * factor), decoded(self.weight, importance))

    def test_columns_that_saw_no_input_count_the_same(self, decoded):
        silent = torch.ones(SHAPE[1])
        silent[64:192] = 0
        assert torch.equal(decoded(self.weight, silent), decoded(self.weight, torch.ones(SHAPE[1])))

    def test_one_huge_value_does_not_ruin_the_other_columns(self, decoded):
        importance = torch.ones(SHAPE[1])
        importance[5::64] = 1e30
        found = decoded(self.weight, importance)
        assert self.cost(found, importance / 1e30) < 0.3 * self.cost(decoded(self.weight), importance / 1e30)
        assert relative_error(found, self.weight) < 0.125


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("searches", [True, False])
def test_a_value_that_is_not_finite_is_refused(value, searches):
    weight = randn(*SHAPE)
    weight[-1, -1] = value
    with failing("weight holds NaN or infinity"):
        Layer(weight, searches=searches)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_awkward_weights_verify_and_do_not_depend_on_the_threads(dtype, monkeypatch):
    monkeypatch.setattr("hubconv_core.tensor.CHUNK_ELEMENTS", 2_000)
    weights = {"model.layers.0.mlp.up_proj.weight": awkward(dtype).clamp(-6e4, 6e4)}
    save(llama_folder("source") / "model.safetensors", weights)
    for threads in (1, 3):
        hubconv.convert("source", "w4a16", threads=threads, output=f"out-{threads}")
    assert hubconv.verify("out-1", "source").problems == []
    stored, again = load_all("out-1"), load_all("out-3")
    assert "model.layers.0.mlp.up_proj.weight_packed" in stored
    assert all(same_bytes(stored[name], again[name]) for name in stored)


@pytest.mark.parametrize("target", ["w4a16", "nvfp4"])
def test_spiky_weights_under_a_spiky_imatrix_verify(target):
    spiky = gaussian(*SHAPE) * (2 * gaussian(*SHAPE, seed=1)).exp() * torch.logspace(-9, 0, SHAPE[0])[:, None]
    save(llama_folder("source") / "model.safetensors", {"model.layers.0.mlp.up_proj.weight": spiky.half()})
    imatrix = write_imatrix("imatrix.gguf", {"blk.0.ffn_up": uneven_importance().pow(8).numpy()})
    hubconv.convert("source", target, imatrix=imatrix, output="weighted")
    hubconv.convert("source", target, output="plain")
    assert hubconv.verify("weighted", "source").problems == []
    name = "model.layers.0.mlp.up_proj.weight_scale"
    assert not same_bytes(load_all("weighted")[name], load_all("plain")[name])
