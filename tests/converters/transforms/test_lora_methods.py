"""LyCORIS's methods and the further keys that ComfyUI takes, judged by peft or by their formulas."""

import peft
import pytest
import torch
from safetensors.torch import load_file

import hubconv
from tests.support.files import refused, save, write
from tests.support.loras import assert_close, baked, change_of, kohya, noise, pair

WIDTH = 8
QKV = "double_blocks.0.img_attn.qkv.weight"
LINEAR1 = "single_blocks.0.linear1.weight"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def flux(width=WIDTH):
    """Saves the tensors by which Flux is recognised, and its fused layers."""
    shapes = {
        "img_in.weight": (width, 4),
        "img_in.bias": (width,),
        "double_blocks.0.img_attn.norm.key_norm.scale": (4,),
        "single_blocks.0.norm.key_norm.scale": (4,),
        QKV: (3 * width, width),
        "double_blocks.0.txt_attn.proj.weight": (width, width),
        LINEAR1: (4 * width, width),
    }
    tensors = {name: noise(*shape) for name, shape in shapes.items()}
    return save("flux.safetensors", tensors), tensors


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (peft.LoHaConfig, {}),
        (peft.LoHaConfig, {"use_effective_conv2d": True}),
        (peft.LoKrConfig, {}),
        (peft.LoKrConfig, {"decompose_both": True}),
        (peft.LoKrConfig, {"use_effective_conv2d": True}),
    ],
    ids=["loha", "loha-tucker", "lokr", "lokr-both", "lokr-tucker"],
)
def test_loha_and_lokr_match_peft_in_its_own_form_and_in_lycoris(kind, settings):
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(36, 48), "conv": torch.nn.Conv2d(36, 48, 3)})
    source = save("source.safetensors", model.state_dict())
    tuned = peft.get_peft_model(model, kind(r=2, alpha=5, target_modules=["fc", "conv"], **settings))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.5)
    tuned.save_pretrained("adapter")
    expected = tuned.merge_and_unload().state_dict()

    hubconv.convert(source, "fp32", lora="adapter", output="peft.safetensors")
    assert_close(load_file("peft.safetensors"), expected)

    saved = load_file("adapter/adapter_model.safetensors")
    assert any("_t2" in key for key in saved) == ("use_effective_conv2d" in settings)
    lycoris = {key.replace("base_model.model.", "lycoris_"): tensor for key, tensor in saved.items()}
    alphas = {f"lycoris_{name}.alpha": torch.tensor(5) for name in ("fc", "conv")}
    assert_close(baked(source, lycoris | alphas), expected)


def test_a_lokr_of_two_whole_matrices_ignores_its_alpha():
    source, tensors = flux()
    module = "transformer.transformer_blocks.0.attn.to_k"
    outer, inner = noise(2, 4), noise(4, 2)
    lora = {f"{module}.lokr_w1": outer, f"{module}.lokr_w2": inner, f"{module}.alpha": torch.tensor(1e10)}
    tensors[QKV][WIDTH : 2 * WIDTH] += 0.5 * torch.kron(outer, inner)
    assert_close(baked(source, lora, ":0.5"), tensors)


def test_a_locon_with_a_middle_tensor_computes_its_three_convolutions():
    weight, picture = noise(6, 4, 3, 3), noise(1, 4, 5, 5)
    factors = {"down": noise(2, 4, 1, 1), "mid": noise(2, 2, 3, 3), "up": noise(6, 2, 1, 1)}
    lora = {f"lora_unet_conv.lora_{side}.weight": tensor for side, tensor in factors.items()}
    found = baked(save("source.safetensors", {"conv.weight": weight}), lora)["conv.weight"]
    branch = picture
    for kernel in factors.values():
        branch = torch.conv2d(branch, kernel)
    assert torch.allclose(torch.conv2d(picture, found), torch.conv2d(picture, weight) + branch, atol=1e-6)


def with_dora(weight, change, scale, strength):
    """Rescales outputs by their lengths before the change, as ComfyUI does, and inputs by those after it."""
    changed = weight + change.reshape(weight.shape)
    measured = changed if scale.shape[0] == 1 else weight
    axes = [axis for axis, size in enumerate(scale.shape) if size == 1]
    return torch.lerp(weight, changed * scale / measured.square().sum(axes, keepdim=True).sqrt(), strength)


@pytest.mark.parametrize("scale_shape", [(6, 1, 1, 1), (1, 4, 1, 1)])
def test_dora_scales_either_side_of_a_convolution(scale_shape):
    weight, scale = noise(6, 4, 3, 3), noise(*scale_shape) + 1
    lora = pair("lora_unet_conv", weight.shape) | {"lora_unet_conv.dora_scale": scale}
    found = baked(save("source.safetensors", {"conv.weight": weight}), lora, ":0.7")
    assert_close(found, {"conv.weight": with_dora(weight, change_of(lora, "lora_unet_conv"), scale, 0.7)})


def test_doras_on_slices_of_one_weight_stream_from_the_hub_one_after_another(hub):
    width = 600
    source, tensors = flux(width)
    hub.add("lab/flux", save("repo/flux.safetensors", tensors).parent)
    lora = {}
    pieces = {"attn.to_q": (0, (width, 1)), "attn.to_v": (2, (1, width)), "proj_mlp": (3, (width, 1))}
    for name, (_, scale_shape) in pieces.items():
        module = f"transformer.single_transformer_blocks.0.{name}"
        lora |= pair(module, (width, width)) | {f"{module}.dora_scale": noise(*scale_shape) + 4}
    whole = noise(4 * width, width)
    hub.add("lab/dora", save("dora/x.safetensors", lora).parent)
    hub.add("lab/diff", save("diff/x.safetensors", {"single_blocks.0.linear1.diff": whole}).parent)
    hubconv.convert("lab/flux", "fp32", lora=["lab/dora:0.5", "lab/diff", "lab/dora"], output="o.safetensors")

    def apply_dora(strength):
        for name, (position, _) in pieces.items():
            module = f"transformer.single_transformer_blocks.0.{name}"
            rows = tensors[LINEAR1][position * width : (position + 1) * width]
            rows[:] = with_dora(rows, change_of(lora, module), lora[f"{module}.dora_scale"], strength)

    apply_dora(0.5)
    tensors[LINEAR1] += whole
    apply_dora(1.0)
    assert_close(load_file("o.safetensors"), tensors)
    assert hubconv.verify("o.safetensors", source).problems == []


def test_the_most_loras_that_a_job_takes_can_all_change_one_slice():
    source, tensors = flux()
    module = "transformer.transformer_blocks.0.attn.to_k"
    lora = pair(module, (WIDTH, WIDTH)) | {f"{module}.dora_scale": torch.ones(1, WIDTH)}
    hubconv.convert(source, "fp32", lora=[save("a.safetensors", lora)] * 32, output="o.safetensors")
    rows = tensors[QKV][WIDTH : 2 * WIDTH]
    for _ in range(32):
        rows[:] = with_dora(rows, change_of(lora, module), torch.ones(1, WIDTH), 1.0)
    assert_close(load_file("o.safetensors"), tensors)


def test_xlabs_names_its_layers_after_its_processors():
    source, tensors = flux()
    lora = {}
    for module, name, rows in [
        ("double_blocks.0.processor.qkv_lora1", QKV, 3 * WIDTH),
        ("double_blocks.0.processor.proj_lora2", "double_blocks.0.txt_attn.proj.weight", WIDTH),
        ("single_blocks.0.processor.qkv_lora", LINEAR1, 3 * WIDTH),
    ]:
        up, down = noise(rows, 2), noise(2, WIDTH)
        lora |= {f"{module}.up.weight": up, f"{module}.down.weight": down}
        tensors[name][:rows] += up @ down
    assert_close(baked(source, lora), tensors)


def test_a_control_lora_widens_the_input_layer_and_replaces_the_norms():
    source, tensors = flux()
    up, down, bias, scale = noise(WIDTH, 2), noise(2, 8), noise(WIDTH), noise(4)
    lora = {"img_in.lora_B.weight": up, "img_in.lora_A.weight": down, "img_in.lora_B.bias": bias}
    tensors["img_in.weight"] = torch.nn.functional.pad(tensors["img_in.weight"], (0, 4)) + 0.5 * up @ down
    tensors["img_in.bias"] += 0.5 * bias
    replaced = {"single_blocks.0.norm.key_norm.scale": scale}
    assert_close(baked(source, lora | replaced, ":0.5"), tensors | replaced)


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("diffusion_model.blocks.0.diff_m", "blocks.0.modulation"),
        ("diffusion_model.head.modulation.diff", "head.modulation"),
        ("transformer.blocks.0.scale_shift_table.diff", "blocks.0.modulation"),
        ("lora_unet_blocks_0_norm3.w_norm", "blocks.0.norm3.weight"),
        ("lora_unet__blocks_0_norm3.b_norm", "blocks.0.norm3.bias"),
        ("diffusion_model.blocks.0.norm3.bias.diff", "blocks.0.norm3.bias"),
    ],
)
def test_differences_reach_norms_and_bare_parameters(key, name):
    shapes = {"head.modulation": (1, 2, 8), "blocks.0.modulation": (1, 6, 8)}
    shapes |= {
        "blocks.0.self_attn.q.weight": (8, 8),
        "blocks.0.norm3.weight": (8,),
        "blocks.0.norm3.bias": (8,),
    }
    tensors = {each: noise(*shape) for each, shape in shapes.items()}
    source = save("wan.safetensors", tensors)
    difference = noise(*shapes[name])
    assert_close(baked(source, {key: difference}, ":2"), tensors | {name: tensors[name] + 2 * difference})


def test_a_table_may_be_flat_on_one_side_but_never_transposed():
    tensors = {"flat": noise(12), "table": noise(3, 4)}
    source = save("source.safetensors", tensors)
    difference = noise(3, 4)
    found = baked(source, {"flat.diff": difference})
    assert_close(found, tensors | {"flat": tensors["flat"] + difference.flatten()})
    refused("does not fit", source, "fp32", lora=save("x.safetensors", {"table.diff": noise(4, 3)}))


QKV_LAYER = kohya("lora_unet", QKV)
LOKR = {f"{QKV_LAYER}.lokr_w1": torch.ones(3, 1), f"{QKV_LAYER}.lokr_w2": torch.ones(WIDTH, WIDTH)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{QKV_LAYER}.lokr_w1": torch.ones(2, 1)}, "does not fit"),
        ({f"{QKV_LAYER}.dora_scale": torch.ones(5, 1)}, "does not fit"),
        ({f"{QKV_LAYER}.lokr_w1": torch.full((3, 1), torch.inf)}, "NaN or infinity"),
        ({f"{QKV_LAYER}.lora_up.weight": torch.ones(24, 1)}, "several methods"),
        ({f"{QKV_LAYER}.lokr_w3": torch.ones(1)}, "no part of one plain LoRA"),
        ({"transformer_blocks.0.attn.to_q.set_weight": torch.ones(WIDTH, WIDTH)}, "under two names"),
        ({"lora_unet_img_in.oft_blocks": torch.ones(2, 4, 4)}, "uses OFT"),
        ({"lora_unet_img_in.a1.weight": torch.ones(2, 4)}, "uses GLoRA"),
    ],
    ids=range(8),
)
def test_skipping_hides_no_damage(changes, message):
    source, _ = flux()
    refused(message, source, "fp32", lora=save("x.safetensors", LOKR | changes), skip_unmatched=True)


def test_a_lora_cannot_widen_a_layer_that_a_config_describes():
    names = ("x_embedder", "context_embedder", "time_text_embed.timestep_embedder.linear_1")
    tensors = {f"{name}.weight": noise(WIDTH, 4) for name in names}
    tensors["transformer_blocks.0.attn.norm_added_k.weight"] = noise(4)
    save("source/diffusion_pytorch_model.safetensors", tensors)
    write("source/config.json", {"_class_name": "MyFlux"})
    lora = pair("img_in", (WIDTH, 8)) | {"img_in.reshape_weight": torch.tensor([WIDTH, 8])}
    refused("no longer fit its config", to="fp32", lora=save("x.safetensors", lora))
