"""One read serves several targets, and changes none of them."""

from collections import Counter

import hubconv
from hubconv_core.schemes.gguf_blocks import GgufEncoder
from tests.released import sources


def test_a_target_has_the_same_bytes_beside_one_that_needs_other_chunks(hub, monkeypatch):
    monkeypatch.setattr("hubconv_core.tensor.CHUNK_ELEMENTS", 5_000)
    sources.add_to_hub(hub, "wide")
    together = hubconv.convert("lab/wide", "w4a16,mlx:4bit,fp8-block", output="together")
    assert hub.bytes_served() < 1.5 * together.outputs[0].source_bytes
    for number, output in enumerate(together.outputs):
        (alone,) = hubconv.convert("lab/wide", output.target, output=f"alone-{number}").outputs
        weights = [(each.path / "model.safetensors").read_bytes() for each in (output, alone)]
        assert weights[0] == weights[1], output.target


def test_types_that_give_a_tensor_the_same_scheme_encode_it_once(monkeypatch):
    calls = Counter()
    encode = GgufEncoder.encode

    def counting(encoder, chunk):
        calls[chunk.tensor.name] += 1
        return encode(encoder, chunk)

    monkeypatch.setattr(GgufEncoder, "encode", counting)
    sources.write_imatrix("imatrix.dat", {"blk.0.attn_q.weight": 256})
    hubconv.convert(
        sources.build("wide"), "gguf:q4_k_m,q4_k_s", imatrix="imatrix.dat", output="out", threads=1
    )
    assert (calls["blk.0.attn_q.weight"], calls["blk.0.attn_v.weight"]) == (1, 2)
    assert hubconv.verify("out", "wide").problems == []
