"""MLX's affine form, judged by `mx.dequantize` and compared with `mx.quantize`."""

import mlx.core as mx
import numpy as np
import pytest

from hubconv_core.blob import Extent, MemoryBlob
from hubconv_core.encoder import Chunk, Deviation
from hubconv_core.errors import HubconvError
from hubconv_core.formats.imatrix import Importance
from hubconv_core.schemes.mlx_affine import MlxAffine
from hubconv_core.tensor import Reader, Tensor

WIDTHS = (2, 3, 4, 5, 6, 8)
DTYPES = {"BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32}


def tensor_of(values, dtype):
    raw = np.array(mx.array(np.asarray(values, np.float32)).astype(DTYPES[dtype]).view(mx.uint8))
    blob = MemoryBlob("weights", raw.ravel().data)
    return Tensor("layer.weight", dtype, np.shape(values), Extent(blob, 0, blob.size))


def values_of(tensor):
    return tensor.values(Reader(), range(tensor.count)).reshape(tensor.shape).astype(np.float64)


def floats(array):
    return np.array(array.astype(mx.float32), np.float64)


class Layer:
    def __init__(self, tensor, bits=4, group_size=64, *, searches=True, importance=None):
        if importance is not None:
            importance = Importance(tensor_of(importance, "F32"))
        encoder = MlxAffine(bits=bits, group_size=group_size, searches=searches, importance=importance)
        chunks = (Chunk(tensor, run, tensor.read(Reader(), run), 0) for run in tensor.chunks())
        pieces, deviations = zip(*map(encoder.encode, chunks), strict=True)
        self.stored = [
            mx.array(np.concatenate(parts)).view(DTYPES.get(spec.dtype, mx.uint32)).reshape(spec.shape)
            for parts, spec in zip(zip(*pieces, strict=True), encoder.specs(tensor), strict=True)
        ]
        self.deviation = sum(deviations, Deviation())
        self.form = {"bits": bits, "group_size": group_size}
        self.decoded = floats(mx.dequantize(*self.stored, **self.form))
        self.errors = self.decoded - values_of(tensor)

    def codes(self):
        packed, scales, _ = self.stored
        return floats(mx.dequantize(packed, mx.ones(scales.shape), mx.zeros(scales.shape), **self.form))


def samples():
    random = np.random.default_rng(0)
    shape = (97, 384)
    gaussian = random.normal(0, 0.02, shape)
    return {
        "gaussian": gaussian,
        "heavy tails": random.standard_t(3, shape) * 0.02,
        "uneven columns": gaussian * random.lognormal(0, 0.6, shape[1]),
        "loud columns": gaussian * np.where(random.random(shape[1]) < 0.03, 5, 1),
        "half zeros": gaussian * (random.random(shape) < 0.5),
        "off centre": gaussian + 0.06,
    }


def awkward():
    """Rows from subnormal to large, and rows that fit no line."""
    values = np.random.default_rng(1).normal(size=(23, 128)) * np.logspace(-9, 3, 23)[:, None]
    values[1] *= 1e-31
    values[10] = 0
    values[11] = -0.3
    values[12, 1:] = 0
    values[13] += 100
    values[14] = np.sign(values[14])
    return values


@pytest.mark.parametrize(("dtype", "group_size"), [("BF16", 64), ("F16", 128), ("F32", 32)])
@pytest.mark.parametrize("bits", WIDTHS)
def test_the_error_is_lower_than_that_of_mx_quantize(bits, dtype, group_size):
    for name, values in samples().items():
        tensor = tensor_of(values, dtype)
        layer = Layer(tensor, bits, group_size)
        weight = mx.array(values_of(tensor)).astype(DTYPES[dtype])
        theirs = floats(mx.dequantize(*mx.quantize(weight, **layer.form), **layer.form)) - values_of(tensor)
        assert np.linalg.norm(layer.errors) <= 0.97 * np.linalg.norm(theirs), name


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", WIDTHS)
def test_codes_are_the_nearest_for_the_stored_grid_and_little_is_clipped(bits, dtype):
    tensor = tensor_of(awkward(), dtype)
    wanted = values_of(tensor).reshape(-1, 32)
    top = 2**bits - 1
    lopsided = np.where(np.arange(128) % 29, 0, 1e30)
    for options in ({"searches": False}, {}, {"importance": lopsided}, {"importance": np.zeros(128)}):
        layer = Layer(tensor, bits, 32, **options)
        scales, biases = (floats(each).reshape(-1, 1) for each in layer.stored[1:])
        codes = layer.codes().reshape(-1, 32)
        places = (wanted - biases) / scales
        assert np.abs(codes - places.clip(0, top)).max() <= 0.5001
        clipped = np.abs((places - places.clip(0, top)) * scales)
        reach = 1e-6 if "searches" in options else min(1 / 3, 3 / top)
        assert (clipped <= np.ptp(wanted, axis=1, keepdims=True) * reach).all()
        assert not layer.errors[10:12].any()
        exact_errors = codes * scales + biases - wanted
        assert layer.deviation.noise == pytest.approx(np.square(exact_errors).sum(), rel=1e-3)
        assert layer.deviation.signal == pytest.approx(np.square(wanted).sum(), rel=1e-5)


def test_without_a_search_the_grid_runs_from_the_minimum_to_the_maximum():
    tensor = tensor_of(samples()["gaussian"], "F32")
    groups = values_of(tensor).reshape(97, -1, 64)
    _, scales, biases = Layer(tensor, searches=False).stored
    assert np.array_equal(floats(biases), groups.min(-1))
    assert np.allclose(floats(scales), np.ptp(groups, axis=-1) / 15, rtol=1e-6, atol=0)


def test_each_expert_is_fitted_by_its_own_importance_wherever_the_chunks_end(monkeypatch):
    values = np.random.default_rng(2).normal(size=(5, 21, 128))
    matters = np.arange(128) % 32 == np.arange(5)[:, None]
    importance = np.where(matters, 1e4, 1.0)
    monkeypatch.setattr("hubconv_core.tensor.CHUNK_ELEMENTS", 50 * 128)
    stack = Layer(tensor_of(values, "BF16"), importance=importance)
    plain = Layer(tensor_of(values, "BF16"))
    for expert, columns in enumerate(matters):
        alone = Layer(tensor_of(values[expert], "BF16"), importance=importance[expert])
        assert np.array_equal(stack.decoded[expert], alone.decoded)
        assert alone.errors[:, columns].std() < 0.5 * plain.errors[expert][:, columns].std()


@pytest.mark.parametrize("size", [0.2, 2.5])
def test_without_an_importance_a_column_that_stands_out_is_favoured(size):
    values = np.random.default_rng(3).normal(size=(400, 128))
    values[:, ::64] *= size
    tensor = tensor_of(values, "BF16")
    even = Layer(tensor, importance=np.ones(128))
    assert Layer(tensor).errors[:, ::64].std() < 0.8 * even.errors[:, ::64].std()


@pytest.mark.parametrize("searches", [True, False])
@pytest.mark.parametrize(
    ("dtype", "extremes", "complaint"),
    [
        ("BF16", (np.nan, 0), "NaN or infinity"),
        ("F16", (0, -np.inf), "NaN or infinity"),
        ("F16", (60_000, -60_000), "too large"),
        ("F32", (3e38, -3e38), "too large"),
    ],
)
def test_what_mlx_could_not_decode_is_refused(dtype, extremes, complaint, searches):
    values = np.ones((3, 64))
    values[2, 7:9] = extremes
    with pytest.raises(HubconvError, match=complaint):
        Layer(tensor_of(values, dtype), 8, searches=searches)


@pytest.mark.parametrize("bits", WIDTHS)
def test_large_fp16_values_do_not_overflow_as_mlx_decodes_them(bits):
    values = np.random.default_rng(4).uniform(-32_000, 32_000, (64, 64))
    assert np.abs(Layer(tensor_of(values, "F16"), bits).errors).max() < 64_000 / (2**bits - 1)
