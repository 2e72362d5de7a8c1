"""The GGUF kernels, judged by `gguf.quants`. test_real_model.py compares the K types with ggml."""

import gguf
import numpy as np
import pytest

from benchmarks import ggml
from hubconv_core.kernels.gguf import quantize
from hubconv_core.tables.schemes import GGUF_SCHEMES, BlockBounds
from tests.support.programs import program

BLOCK_TYPES = {dtype: scheme for dtype, scheme in GGUF_SCHEMES.items() if scheme.quantizes}
IQ_TYPES = [dtype for dtype in BLOCK_TYPES if dtype.startswith("IQ")]


def awkward_values():
    generator = np.random.default_rng(0)
    scaled = generator.normal(size=(400, 256)) * 10.0 ** generator.uniform(-9, 3, (400, 1))
    ties = generator.integers(-8, 9, (100, 256)) / 4
    halves = np.tile(np.r_[127, np.arange(31) - 15.5], (1, 8))
    edges = [np.full((1, 256), value) for value in (0.0, -0.0, 1.0, -3.0)]
    return np.concatenate([scaled, ties, halves, np.abs(scaled[:8]), *edges]).astype(np.float32)


def decoded(blocks, dtype):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[dtype]).reshape(-1, 256)


@pytest.mark.parametrize("dtype", ["Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"])
def test_classic_types_equal_the_librarys_byte_for_byte(dtype):
    values = awkward_values()
    assert (
        quantize(values.ravel(), dtype)[0].tobytes()
        == gguf.quantize(values, gguf.GGMLQuantizationType[dtype]).tobytes()
    )


@pytest.mark.parametrize("dtype", BLOCK_TYPES)
@pytest.mark.parametrize("rows", [1, 2, 513])
def test_the_measured_error_is_that_of_the_decoded_bytes(dtype, rows):
    values = awkward_values()[:rows]
    blocks, noise, signal = quantize(values.ravel(), dtype)
    assert noise == pytest.approx(np.sum((decoded(blocks, dtype) - values.astype(float)) ** 2), rel=1e-3)
    assert signal == pytest.approx(np.sum(values.astype(float) ** 2), rel=1e-4)


@pytest.mark.parametrize("dtype", [dtype for dtype, scheme in BLOCK_TYPES.items() if scheme.block == 256])
def test_important_columns_come_out_better(dtype):
    generator = np.random.default_rng(0)
    values = generator.normal(size=(64, 768)).astype(np.float32)
    importance = np.where(generator.random(768) < 0.15, 100, 1).astype(np.float32)

    def weighted_error(weights):
        errors = decoded(quantize(values.ravel(), dtype, weights)[0], dtype).reshape(values.shape) - values
        return np.sum(importance * errors**2)

    assert weighted_error(importance) < 0.9 * weighted_error(None)
    assert weighted_error(importance * 0) == pytest.approx(weighted_error(None), rel=0.02)


@pytest.mark.parametrize("dtype", BLOCK_TYPES)
def test_the_table_has_the_librarys_block_sizes(dtype):
    scheme = BLOCK_TYPES[dtype]
    elements, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
    assert scheme.block == elements
    if isinstance(scheme.tolerance, BlockBounds):
        assert 8 * len(scheme.tolerance.codes) == elements * scheme.tolerance.bits


@pytest.mark.parametrize("dtype", IQ_TYPES)
def test_a_block_depends_on_nothing_but_its_values_and_their_importance(dtype):
    values = awkward_values()[-150:]
    importance = np.random.default_rng(0).lognormal(0, 2, 768).astype(np.float32)
    whole = quantize(values.ravel(), dtype, importance)[0]
    pieces = [quantize(piece.ravel(), dtype, importance)[0] for piece in np.split(values, [3, 57])]
    assert whole.tobytes() == np.concatenate(pieces).tobytes()


@pytest.mark.parametrize("dtype", [*IQ_TYPES, "MXFP4"])
def test_zeros_and_denormals_are_stored_and_what_cannot_be_shows_in_the_sums(dtype):
    values = np.random.default_rng(0).normal(size=512).astype(np.float32)
    for factor in (0.0, 1e-42, 1e-20):
        blocks, noise, signal = quantize(values * np.float32(factor), dtype)
        assert np.abs(decoded(blocks, dtype)).max() <= 5 * factor
        assert np.isfinite(noise + signal)
    too_large = [1e12, 3e38] if dtype in IQ_TYPES else []
    for value in (np.nan, np.inf, -np.inf, *too_large):
        values[300] = value
        assert not np.isfinite(sum(quantize(values, dtype)[1:])), value


@pytest.mark.parametrize("is_weighted", [False, True])
def test_values_that_were_mxfp4_are_stored_exactly(is_weighted):
    generator = np.random.default_rng(0)
    # Each exponent, with each code as the largest.
    exponents, largest = np.divmod(np.arange(255 * 8), 8)
    sizes = generator.integers(0, largest[:, None] + 1, (largest.size, 32))
    codes = sizes + 8 * generator.integers(0, 2, sizes.shape)
    blocks = np.column_stack([exponents, codes[:, :16] + 16 * codes[:, 16:]]).astype(np.uint8)
    with np.errstate(over="ignore"):
        values = np.nan_to_num(decoded(blocks, "MXFP4"), posinf=0, neginf=0)
    importance = generator.lognormal(0, 8, 256).astype(np.float32) if is_weighted else None
    again, noise, signal = quantize(values.ravel(), "MXFP4", importance)
    assert np.array_equal(decoded(again, "MXFP4"), values)
    assert noise == 0 < signal < np.inf


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_XXS", "MXFP4"])
def test_the_weighted_error_is_no_more_than_ggmls(dtype):
    """benchmarks/ has the other two, for which ggml takes seconds to build its tables."""
    generator = np.random.default_rng(0)
    values = generator.standard_t(5, (32, 768)).astype(np.float32)
    importance = generator.lognormal(0, 2, 768).astype(np.float32)
    ours = quantize(values.ravel(), dtype, importance)[0]
    theirs = ggml.quantize(program("llama-quantize"), values, dtype, importance).ravel()
    errors = [decoded(blocks, dtype).reshape(values.shape) - values for blocks in (ours, theirs)]
    assert np.sum(importance * errors[0] ** 2) < np.sum(importance * errors[1] ** 2)
