"""Block-scaled fp8 and the 8-bit scale searches, against torch's own rounding."""

import numpy as np
import pytest
import torch

import hubconv
from hubconv_core.blob import Extent, MemoryBlob
from hubconv_core.encoder import Chunk, Deviation
from hubconv_core.formats.imatrix import Importance
from hubconv_core.schemes.fp8 import RowScaledFp8
from hubconv_core.schemes.fp8_block import BlockScaledFp8
from hubconv_core.schemes.int8 import CompressedInt8
from hubconv_core.tensor import Reader, Tensor
from hubconv_core.tensor_views import constant
from tests.support.files import failing, llama_folder, load_all, randn, relative_error, same_bytes
from tests.support.importance import uneven

DTYPES = {
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "I8": torch.int8,
}
SEARCHING = {
    "fp8": RowScaledFp8,
    "fp8-block": BlockScaledFp8,
    "int8": lambda importance: CompressedInt8(packs=False, importance=importance),
}


def encoded(encoder, weight):
    """Gives the codes, each value's scale and the encoder's own measure of its error."""
    blob = MemoryBlob("weight", memoryview(weight.view(torch.uint8).numpy().tobytes()))
    dtype = next(name for name, each in DTYPES.items() if each == weight.dtype)
    tensor = Tensor("layer.weight", dtype, tuple(weight.shape), Extent(blob, 0, blob.size))
    runs = tensor.chunks(encoder.rows_together)
    chunks = [encoder.encode(Chunk(tensor, run, tensor.read(Reader(), run), 0)) for run in runs]
    codes, scales = (
        torch.from_numpy(np.concatenate([pieces[number] for pieces, _ in chunks]))
        .view(DTYPES[spec.dtype])
        .reshape(spec.shape)
        for number, spec in enumerate(encoder.specs(tensor))
    )
    scales = scales.float().repeat_interleave(encoder.rows_together, 0)[: len(weight)]
    scales = scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
    return codes, scales, sum((deviation for _, deviation in chunks), Deviation())


def rounded(weight, scales, dtype):
    exact = weight.float() / scales
    return (exact.round() if dtype == torch.int8 else exact).to(dtype)


# The last shape has three chunks, and its rows do not divide the usual chunk.
@pytest.mark.parametrize(
    ("dtype", "shape"), [("F32", (5, 128)), ("BF16", (256, 384)), ("BF16", (300, 8320))], ids=str
)
def test_each_block_is_scaled_to_its_own_peak(dtype, shape):
    weight = randn(*shape, dtype=torch.float32) * randn(shape[0], 1).mul(30).exp()
    weight[:128, -128:] *= 1e-3
    weight = weight.to(DTYPES[dtype])
    codes, scales, deviation = encoded(BlockScaledFp8(), weight)
    assert same_bytes(codes, rounded(weight, scales, codes.dtype))
    peaks = torch.max_pool2d((weight.float() / scales).abs()[None], 128, ceil_mode=True)
    assert ((peaks > 448 * 0.99) & (peaks < 448.001)).all()
    assert deviation.relative == pytest.approx(relative_error(codes.float() * scales, weight), rel=1e-3)


def test_the_engine_gives_whole_blocks_beside_a_target_that_needs_none(hub):
    # The usual chunk would have 910 of these rows.
    hub.add("lab/model", llama_folder("source", layers=1, width=1152))
    _, blocks = hubconv.convert("lab/model", "fp8,fp8-block", output="out").outputs
    name = "model.layers.0.mlp.up_proj.weight"
    codes, scales, _ = encoded(BlockScaledFp8(), load_all("source")[name])
    stored = load_all(blocks.path)
    assert same_bytes(stored[name], codes)
    assert torch.equal(stored[f"{name}_scale"].float(), scales[::128, ::128])


@pytest.mark.parametrize(("name", "stride"), [("fp8", 8), ("fp8-block", 8), ("int8", 1)])
def test_a_search_finds_the_best_of_its_scales_and_never_clamps(name, stride):
    sums = uneven(256)
    weight = randn(140, 256)
    # The weights of the columns that count most are often tiny, and then subnormal in fp8.
    weight[:, sums.argmax()] *= 1e-4
    encoder = SEARCHING[name](Importance(constant("sums", sums * 1e20)))
    codes, scales, _ = encoded(encoder, weight)
    _, plain, _ = encoded(SEARCHING[name](None), weight)
    assert same_bytes(codes, rounded(weight, scales, codes.dtype))
    assert ((scales >= plain) & (scales < plain * (1 + stride / 8))).all()

    def errors(scales):
        squares = (rounded(weight, scales, codes.dtype).float() * scales - weight).square()
        block = (128, 128) if name == "fp8-block" else (1, 256)
        return torch.nn.functional.avg_pool2d(squares[None] * torch.from_numpy(sums), block, ceil_mode=True)

    trials = [(plain.view(torch.int32) + (step * stride << 16)).view(torch.float32) for step in range(16)]
    assert torch.allclose(errors(scales), torch.stack([errors(each) for each in trials]).amin(0), 1e-3, 0)


@pytest.mark.parametrize("name", SEARCHING)
def test_zeros_stay_zeros_and_non_finite_values_are_refused(name):
    for importance in (None, Importance(constant("sums", np.zeros(128)))):
        weight = torch.zeros(3, 128, dtype=torch.bfloat16)
        codes, scales, _ = encoded(SEARCHING[name](importance), weight)
        assert not (codes.float() * scales).any()
        for value in (torch.inf, torch.nan):
            weight[1, 5] = value
            with failing("holds NaN or infinity"):
                encoded(SEARCHING[name](importance), weight)
