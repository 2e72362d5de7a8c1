"""`--to comfy`, `--onto`, and scaled fp8 as input."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors import safe_open
from safetensors.torch import load_file

import hubconv
from tests.hub import ALICE
from tests.support import transformers_models
from tests.support.files import (
    assert_same_tensors,
    cli,
    contents,
    failing,
    llama_folder,
    load_all,
    ltx2,
    randn,
    refused,
    relative_error,
    save,
    write,
)

PREFIX = "model.diffusion_model."
QUERY = "transformer_blocks.0.attn1.to_q."
TABLE = "transformer_blocks.0.scale_shift_table"


def fine_tune(prefix="model."):
    tensors = {name: t for name, t in ltx2(prefix="", seed=50).items() if name.startswith((QUERY, TABLE))}
    return {prefix + name: tensor for name, tensor in {**tensors, "new.weight": randn(4, 4)}.items()}


@pytest.fixture
def base():
    tensors = {**ltx2(), "vocoder.steps": torch.arange(3)}
    tensors[PREFIX + TABLE] = tensors[PREFIX + TABLE].float()
    save("base/base.safetensors", tensors, {"config": '{"vae": 1}', "license": "long text"})
    return tensors


def merged(base):
    result = {**base, **fine_tune(PREFIX)}
    return {**result, PREFIX + TABLE: result[PREFIX + TABLE].float()}


def run(source="ft.safetensors", to="comfy", **options):
    (output,) = hubconv.convert(source, to, output="out.safetensors", overwrite=True, **options).outputs
    given = {name: options[name] for name in ("onto", "lora") if name in options}
    verification = hubconv.verify("out.safetensors", source, **given)
    assert (verification.problems, verification.compared) == ([], True)
    return load_file("out.safetensors"), output


@pytest.mark.parametrize(
    "prefix",
    [
        "model.",
        "",
        PREFIX,
        "diffusion_model.",
        "_orig_mod.",
        "module.",
        "module._orig_mod.model.",
        "model._orig_mod.",
        f"{PREFIX}diffusion_model.",
    ],
)
def test_a_merge_whatever_the_trainers_prefix(base, prefix):
    save("ft.safetensors", fine_tune(prefix), {"steps": "100"})
    assert_same_tensors(run()[0], fine_tune(PREFIX))
    tensors, output = run(onto="base/base.safetensors")
    assert_same_tensors(tensors, merged(base))
    assert safe_open("out.safetensors", "pt").metadata() == {
        "config": '{"vae": 1}',
        "steps": "100",
        "format": "pt",
    }
    assert output.notes == [
        "Merged onto base: 3 tensors replaced (1 given the base's dtype), 8 copied, 1 new "
        f"({PREFIX}new.weight)."
    ]


def test_running_on_its_own_output_changes_nothing(base):
    run(save("ft.safetensors", fine_tune()), onto="base")
    first = Path("out.safetensors").rename("first.safetensors")
    for options in ({}, {"onto": "base"}):
        assert_same_tensors(run(first, **options)[0], load_file(first))


def test_what_cannot_be_merged(base):
    refused(
        "shares no tensor names",
        save("a.safetensors", {"model.other.weight": randn(2, 2)}),
        "comfy",
        onto="base",
    )
    refused(
        r"has shape \[2, 2\] in the fine-tune",
        save("b.safetensors", {f"{QUERY}weight": randn(2, 2)}),
        "comfy",
        onto="base",
    )
    refused(
        "would both be named",
        save("c.safetensors", {"model.x": randn(2), "module.model.x": randn(2)}),
        "comfy",
    )
    refused("not known to detect", llama_folder("llama"), "comfy")
    save("ft.safetensors", fine_tune())
    refused(
        "would overwrite the source",
        "ft.safetensors",
        "comfy",
        onto="base",
        output="base/base.safetensors",
        overwrite=True,
    )
    save("base/other.safetensors", base)
    refused("base holds several sets of weights: base.safetensors", "ft.safetensors", "comfy", onto="base")
    packed = {
        **base,
        f"{PREFIX}x.weight": torch.zeros(2, 2, dtype=torch.uint8),
        f"{PREFIX}x.weight_scale_2": torch.ones(()),
    }
    refused("quantized in a form", "ft.safetensors", "comfy", onto=save("packed.safetensors", packed))


def scaled(tensors, form):
    """ComfyUI's three ways to mark scaled fp8, and the values that it computes with."""
    stored = dict(tensors)
    values = dict(tensors)
    layers = {}
    for name in [name for name, t in tensors.items() if "blocks" in name and name.endswith("weight")]:
        layer = name.removesuffix("weight")
        scale = tensors[name].float().abs().max() / 448
        stored[name] = (tensors[name].float() / scale).to(torch.float8_e4m3fn)
        values[name] = stored[name].float() * scale
        scales = ("scale_weight", "scale_input") if form == "legacy" else ("weight_scale", "input_scale")
        stored |= {layer + scales[0]: scale, layer + scales[1]: torch.ones(())}
        layers[layer[:-1]] = {"format": "float8_e4m3fn"}
        if form == "markers":
            stored[f"{layer}comfy_quant"] = torch.tensor(
                list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8
            )
    if form == "legacy":
        stored[f"{PREFIX}scaled_fp8"] = torch.zeros(2).to(torch.float8_e4m3fn)
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})} if form == "header" else None
    return save("scaled.safetensors", stored, metadata), values


@pytest.mark.parametrize("form", ["markers", "header", "legacy"])
def test_a_quantized_base_leaves_no_stale_scales(base, form):
    path, values = scaled(base, form)
    tensors, _ = run(save("ft.safetensors", fine_tune()), onto=path)
    assert_same_tensors(tensors, merged({name: value.to(base[name].dtype) for name, value in values.items()}))


@pytest.mark.parametrize("form", ["markers", "header", "legacy"])
def test_comfyuis_scaled_fp8_is_a_source(form):
    path, values = scaled(ltx2(), form)
    assert_same_tensors(run(path, "fp32")[0], {name: value.float() for name, value in values.items()})
    assert safe_open("out.safetensors", "pt").metadata() == {"format": "pt"}
    assert "quantized twice" in run(path, "fp8-e5m2")[1].notes[0]


def test_comfy_leaves_a_scaled_file_as_it_is():
    path, _ = scaled(ltx2(), "markers")
    assert_same_tensors(run(path)[0], load_file(path))


@pytest.mark.parametrize("form", ["compressed-tensors", "block-wise"])
def test_transformers_fp8_comes_back_as_transformers_reads_it(form):
    model = transformers_models.build("llama")
    model.save_pretrained("source")
    hubconv.convert("source", "fp8", output="small")
    if form == "block-wise":
        tensors = load_all("source")
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            blocks = tensors[name].unflatten(0, (-1, 16)).unflatten(2, (-1, 32))
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            tensors[name] = (blocks / scale).to(torch.float8_e4m3fn).reshape(tensors[name].shape)
            tensors[f"{name}_scale_inv"] = scale[:, 0, :, 0].contiguous()
        save("small/model.safetensors", tensors)
        settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}
        write(
            "small/config.json",
            {**json.loads(Path("source/config.json").read_text()), "quantization_config": settings},
        )
    hubconv.convert("small", "fp32", output="wide")
    assert "quantization_config" not in Path("wide/config.json").read_text()
    small, wide = (type(model).from_pretrained(folder, dtype=torch.float32) for folder in ("small", "wide"))
    assert relative_error(*map(transformers_models.output_of, (wide, small))) < 0.01
    assert relative_error(*map(transformers_models.output_of, (wide, model))) < 0.2


def test_partial_blocks_at_the_edges():
    codes = (randn(300, 200) * 100).to(torch.float8_e4m3fn)
    scale = torch.arange(1.0, 7).reshape(3, 2)
    tensors, _ = run(save("in.safetensors", {"a.weight": codes, "a.weight_scale_inv": scale}), "fp32")
    assert torch.equal(
        tensors["a.weight"],
        codes.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:300, :200],
    )


def test_everything_chains_in_one_pass_and_credits_every_source(hub, base):
    write("base/README.md", "---\nlicense: other\nlicense_name: ltx\n---\n")
    hub.add("lab/base", write("base/LICENSE", "Base terms.").parent)
    up = randn(64, 4, seed=1)
    down = randn(4, 64, seed=2)
    keys = {f"diffusion_model.{QUERY}lora_B.weight": up, f"diffusion_model.{QUERY}lora_A.weight": down}
    hub.add(
        "acme/style",
        {**contents(save("style/x.safetensors", keys).parent), "LICENSE": b"Style terms."},
        gated="auto",
    )
    options = {"onto": "lab/base", "lora": "acme/style:0.8", "token": ALICE}
    result = hubconv.convert(save("ft.safetensors", fine_tune()), "fp8", output="out", push=True, **options)
    replaced = sum(base[name].nbytes for name in fine_tune(PREFIX) if name in base)
    assert (
        hub.bytes_served("GET /cdn/.*base.safetensors")
        == Path("base/base.safetensors").stat().st_size - replaced
    )
    assert hub.bytes_served("GET (/lab|/acme|/cdn).*(resolve|safetensors)") == result.fetch_bytes
    exact = fine_tune("")[f"{QUERY}weight"].float() + 0.8 * (up.float() @ down.float())
    tensors = load_all("out")
    assert torch.equal(
        tensors[f"{PREFIX}{QUERY}weight"].float(),
        (exact / (exact.abs().max() / 448)).to(torch.float8_e4m3fn).float(),
    )
    assert hubconv.verify("out", "ft.safetensors", token=ALICE).model_dump(include={"ok", "compared"}) == {
        "ok": True,
        "compared": True,
    }
    repo = hub.repos["alice/ft-style-FP8"]
    card = ModelCard(repo.files["README.md"].decode())
    assert (card.data.base_model, card.data.base_model_relation, card.data.license_name) == (
        ["lab/base", "acme/style"],
        "merge",
        "ltx",
    )
    assert {b"Base terms.", b"Style terms."} < set(repo.files.values())
    assert repo.private
    options["lora"] = "acme/style:0.5"
    with failing("made with another LoRA strength"):
        hubconv.convert("ft.safetensors", "fp8", push=True, **options)


def test_the_scripts_take_their_originals_flags_and_write_only_their_files(base):
    save("ft.safetensors", fine_tune())
    merge = [
        "merge-dit-to-comfy",
        "--dit_checkpoint",
        "ft.safetensors",
        "--original_checkpoint",
        "base/base.safetensors",
    ]
    for _ in range(2):
        assert cli("script", *merge, "--output", "new/merged.safetensors").returncode == 0
    assert (
        cli(
            "script", "convert-to-fp8", "--input", "new/merged.safetensors", "--output", "new/small"
        ).returncode
        == 0
    )
    assert contents("new").keys() == {"merged.safetensors", "small"}
    assert_same_tensors(load_file("new/merged.safetensors"), merged(base))
    expected = {
        n: t.to(torch.float8_e4m3fn) if t.ndim > 1 and t.numel() >= 1024 else t
        for n, t in merged(base).items()
    }
    assert_same_tensors(load_file("new/small"), expected)
    for source in ("missing", "new/small"):
        assert cli("script", "convert-to-fp8", "--input", source, "--output", "new/small").returncode == 1
