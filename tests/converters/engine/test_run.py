"""One read serves several targets, and changes none of them."""

import hubconv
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
