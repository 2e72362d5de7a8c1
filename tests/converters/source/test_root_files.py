"""Which of a pipeline's denoiser and the files in its root is converted for ComfyUI."""

import pytest
import torch
from safetensors.torch import load_file

import hubconv
from tests.support.diffusers_models import flux_pipeline
from tests.support.files import ltx2, randn, save

FP8 = torch.float8_e4m3fn


@pytest.fixture
def single():
    """Saves a pipeline, and gives its denoiser as a single file holds it."""
    flux_pipeline()[0].save_pretrained("repo")
    hubconv.convert("repo", "comfy", output="single.safetensors")
    return load_file("single.safetensors")


def chosen():
    (output,) = hubconv.convert("repo", "bf16", loader="comfyui", dry_run=True).outputs
    return output.files[0].part


def test_only_the_same_model_in_full_precision_is_taken_from_the_root(single):
    first_block = {name: tensor for name, tensor in single.items() if "img_in" in name or "key_norm" in name}
    others = {
        "plain-fp8": {name: tensor.to(FP8) for name, tensor in single.items()},
        "lora": single | {"model.diffusion_model.img_in.lora_A.weight": randn(4, 16)},
        "a-few-layers": first_block,
        "another-family": ltx2(),
        "ae": {"encoder.conv_in.weight": randn(8, 3, 3, 3)},
    }
    for name, tensors in others.items():
        save(f"repo/{name}.safetensors", tensors)
    hubconv.convert("single.safetensors", "int8", output="int8.safetensors")
    save("repo/int8.safetensors", load_file("int8.safetensors"))
    assert chosen() == "transformer/diffusion_pytorch_model.safetensors"

    # The precision of a text encoder beside the denoiser does not count.
    encoder = {"text_encoders.t5xxl.transformer.shared.weight": randn(8, 8).to(FP8)}
    save("repo/full.safetensors", single | encoder)
    assert chosen() == "full.safetensors"


def test_a_quantized_root_file_can_still_be_asked_for(single):
    save("repo/fp8.safetensors", {name: tensor.to(FP8) for name, tensor in single.items()})
    (output,) = hubconv.convert("repo", "comfy", loader="comfyui", dry_run=True).outputs
    assert any("fp8.safetensors" in note for note in output.notes)
    (output,) = hubconv.convert("repo", "comfy", file="fp8.safetensors", dry_run=True).outputs
    assert output.files[0].part == "fp8.safetensors"
