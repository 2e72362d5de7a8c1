"""The GGUF kernels, judged by `gguf.quants`. test_real_model.py compares the K types with ggml."""

import gguf
import numpy as np
import pytest

from hubconv_core.kernels.gguf import quantize
from hubconv_core.tables.schemes import GGUF_SCHEMES

BLOCK_TYPES = {dtype: scheme for dtype, scheme in GGUF_SCHEMES.items() if scheme.quantizes}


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
    assert 8 * len(scheme.tolerance.codes) == elements * scheme.tolerance.bits
