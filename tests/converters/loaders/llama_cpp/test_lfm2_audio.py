"""An LFM2-Audio release as GGUF."""

import wave
from pathlib import Path

import gguf
import pytest
import torch

import hubconv
from tests.support import lfm2_audio as models
from tests.support.files import cli, load_all, randn, refused, relative_error, save, save_shards
from tests.support.llama_cpp import fields_of, last_logits, run, tensors_of


def vocoder_source(folder):
    models.save_release(folder)
    return load_all(folder), load_all(f"{folder}/audio_detokenizer")


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_the_vocoder_holds_what_the_library_would_write(dtype):
    tensors, detokenizer = vocoder_source("LFM2")
    assert (
        cli("script", "lfm2-audio-to-gguf", "LFM2", "--outfile", "v.gguf", "--outtype", dtype).returncode == 0
    )
    stored = tensors_of("v.gguf")
    for name, tensor in {**tensors, **detokenizer}.items():
        if name.startswith(("depth", "audio_embedding", "emb", "istft")):
            kind = (
                "F32"
                if tensor.ndim == 1
                else "F16"
                if dtype[0] == "q" and tensor.shape[1] % 32
                else dtype.upper()
            )
            found = stored.pop(name.replace("bounded_", ""))
            assert (found.tensor_type.name, tuple(found.shape[::-1])) == (kind, tensor.shape)
            assert found.data.tobytes() == gguf.quantize(tensor.float().numpy(), found.tensor_type).tobytes()
    assert not stored
    fields = fields_of("v.gguf")
    assert [fields[key] for key in ("depthformer_n_layer", "depthformer_n_embd", "interleaved_n_audio")] == [
        1,
        64,
        9,
    ]
    run("llama-gguf", "v.gguf", "r", "n")


def test_the_vocoder_from_shards_on_the_hub_with_tied_weights_dropped(hub):
    tensors, _ = vocoder_source("LFM2")
    hubconv.convert("LFM2", "gguf", component="Vocoder", output="whole.gguf")
    assert hubconv.verify("whole.gguf", "LFM2").problems == []
    whole = tensors_of("whole.gguf")
    Path("LFM2/model.safetensors").unlink()
    save_shards(
        "LFM2", {n: t for n, t in tensors.items() if not n.startswith("depth_emb") or "to_logits" not in n}, 2
    )
    hub.add("lab/LFM2-Audio", Path("LFM2"))
    hubconv.convert("lab/LFM2-Audio", "gguf", component="vocoder", output="out")
    found = tensors_of("out/vocoder-LFM2-Audio-Q8_0.gguf")
    assert {n: t.data.tobytes() for n, t in found.items()} == {n: t.data.tobytes() for n, t in whole.items()}
    assert hub.bytes_served() < 0.5 * sum(path.stat().st_size for path in Path("LFM2").rglob("*.safetensors"))


def test_releases_that_cannot_give_a_vocoder():
    tensors, _ = vocoder_source("source")
    for change, message in (
        ({"depthformer." + "x" * 60: randn(2)}, "names over 63 bytes"),
        ({"depth_linear.bias": None}, "needs depth_linear.bias"),
    ):
        save("source/model.safetensors", {n: t for n, t in {**tensors, **change}.items() if t is not None})
        refused(message, to="gguf", component="vocoder")
    Path("source/audio_detokenizer/model.safetensors").unlink()
    refused("no audio_detokenizer/.*Mimi", to="gguf", component="vocoder")


@torch.no_grad()
def test_a_whole_release_by_default(hub):
    backbone = models.save_release("source")
    hub.add("lab/Audio", Path("source"))
    hubconv.convert("lab/Audio", ["gguf:f16", "gguf:q4_0"], output="out")
    names = {
        f"{prefix}Audio-{dtype}.gguf"
        for prefix in ("", "mmproj-", "vocoder-", "tokenizer-")
        for dtype in ("F16", "Q4_0")
    }
    assert {path.name for path in Path("out").glob("*.gguf")} == names
    assert hubconv.verify("out").problems == []
    assert "--tts-speaker-file tokenizer-Audio-F16.gguf" in Path("out/README.md").read_text()
    found, tokens = last_logits("out/Audio-F16.gguf", "Say it again")
    assert relative_error(found, backbone(torch.tensor([tokens])).logits[0, -1]) < 0.01
    assert fields_of("out/tokenizer-Audio-F16.gguf")["lfm2.embedding_length_out"] == 18
    with wave.open("sound.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((torch.arange(8000).sin() * 9000).short().numpy().tobytes())
    for dtype in ("F16", "Q4_0"):
        files = "-m", f"out/Audio-{dtype}.gguf", "--mmproj", f"out/mmproj-Audio-{dtype}.gguf"
        result = run(
            "llama-mtmd-cli",
            *files,
            "--audio",
            "sound.wav",
            "-p",
            "What",
            "-n",
            2,
            "-c",
            256,
            "--chat-template",
            "chatml",
            "-v",
        )
        assert "audio decoded" in result.stdout + result.stderr
    refused("4 parts.*--component", to="gguf", output="one.gguf")


def test_the_folded_batch_norm_equals_torchs():
    models.save_release("source")
    hubconv.convert("source", "gguf:f32", component="mmproj", output="out.gguf")
    stored = tensors_of("out.gguf")
    norm = torch.nn.BatchNorm1d(models.ENCODER_WIDTH).eval()
    prefix = "conformer.layers.0.conv.batch_norm."
    norm.load_state_dict(
        {n.removeprefix(prefix): t for n, t in models.encoder().items() if n.startswith(prefix)}
    )
    scale, shift = (torch.tensor(stored[f"a.blk.0.conv_norm.{name}"].data) for name in ("weight", "bias"))
    values = randn(3, models.ENCODER_WIDTH, dtype=torch.float32)
    torch.testing.assert_close(values * scale + shift, norm(values))
