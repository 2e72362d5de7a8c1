"""Tiny multimodal models of every kind that gets an mmproj, and llama.cpp's error on a picture or a sound.

`errors_of` takes the folder of llama.cpp's programs, so that a newer build than CI's can judge `NEWER_CASES`.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
import transformers as hf

import hubconv
from tests.support.files import relative_error, write
from tests.support.language_models import QWEN4
from tests.support.llama_cpp import VOCABULARY, save_tokenizer
from tests.support.programs import program
from tests.support.transformers_models import EXPERTS, HYBRID, SHARED, SMALL

MEAN = [0.4, 0.5, 0.6]
DEVIATION = [0.2, 0.3, 0.25]
NORMALIZING = {"image_mean": MEAN, "image_std": DEVIATION}
IMAGE_TOKEN = VOCABULARY - 1
AUDIO_TOKEN = VOCABULARY - 2
END_OF_ROW = "[IMG_BREAK]"
# llama.cpp looks these up by name.
SPECIAL_TOKENS = [END_OF_ROW, "<fake_token_around_image>", "<global-img>", "<|img_thumbnail|>", "\n\n"]


def picture(width, height):
    """Gives RGB bytes, in rows: noise over a gradient, so that no two patches are alike."""
    noise = np.random.default_rng(0).integers(0, 128, (height, width, 3))
    gradient = np.linspace(0, 127, height * width).reshape(height, width, 1)
    return (noise + gradient).astype(np.uint8)


def sound():
    time = np.arange(19_200) / 16_000
    noise = np.random.default_rng(0).normal(0, 0.05, time.size)
    return (0.4 * np.sin(2500 * time**2) + noise).astype(np.float32)


def _normalized(pixels):
    return (torch.from_numpy(pixels.copy()) / 255 - torch.tensor(MEAN)) / torch.tensor(DEVIATION)


def _whole_picture(pixels):
    return _normalized(pixels).permute(2, 0, 1)[None]


def _patches(values, side):
    """Cuts a picture into squares, each a row of RGB triples. It also gives their columns and rows."""
    rows, columns = values.shape[0] // side, values.shape[1] // side
    patches = values.reshape(rows, side, columns, side, 3).transpose(1, 2).reshape(1, rows * columns, -1)
    return patches, torch.tensor([[(column, row) for row in range(rows) for column in range(columns)]])


def _qwen_inputs(config, pixels, ids):
    processor = hf.Qwen2VLImageProcessorPil(patch_size=config.vision_config.patch_size, **NORMALIZING)
    inputs = processor(pixels.copy(), return_tensors="pt")
    return {**inputs, "mm_token_type_ids": (ids == IMAGE_TOKEN).int()}


def _gemma3_inputs(config, pixels, ids):
    return {"pixel_values": _whole_picture(pixels), "token_type_ids": (ids == IMAGE_TOKEN).int()}


def _gemma4_inputs(config, pixels, ids):
    tower = config.vision_config
    side = getattr(tower, "model_patch_size", tower.patch_size)
    patches, places = _patches(torch.from_numpy(pixels.copy()) / 255, side)
    types = (ids == IMAGE_TOKEN).int()
    return {"pixel_values": patches, "image_position_ids": places, "mm_token_type_ids": types}


def _gemma4_audio_inputs(config, samples, ids):
    is_unified = config.model_type == "gemma4_unified"
    extractor = hf.Gemma4UnifiedAudioFeatureExtractor() if is_unified else hf.Gemma4AudioFeatureExtractor()
    return extractor([samples.copy()], return_tensors="pt")


def _pixtral_inputs(config, pixels, ids):
    return {"pixel_values": _whole_picture(pixels), "image_sizes": torch.tensor([pixels.shape[:2]])}


def _idefics3_inputs(config, pixels, ids):
    # llama.cpp shows a picture of one tile both as that tile and as the overview.
    tower = config.vision_config
    tokens_per_tile = (tower.image_size // tower.patch_size // config.scale_factor) ** 2
    tiles = int((ids == IMAGE_TOKEN).sum()) // tokens_per_tile
    return {"pixel_values": _whole_picture(pixels).expand(tiles, -1, -1, -1)[None]}


def _lfm2_inputs(config, pixels, ids):
    patches, places = _patches(_normalized(pixels), config.vision_config.patch_size)
    shapes = places[:, -1].flip(-1) + 1
    mask = torch.ones(patches.shape[:2], dtype=torch.int)
    return {"pixel_values": patches, "spatial_shapes": shapes, "pixel_attention_mask": mask}


@dataclass(frozen=True)
class Case:
    model_type: str
    text: dict
    tower: dict
    # Makes transformers' inputs from its config, the picture or sound, and the prompt's tokens.
    inputs: Callable
    # The picture's width and height, which should need no resizing. None for a sound.
    size: tuple | None
    settings: dict = field(default_factory=dict)
    preprocessor: dict = field(default_factory=lambda: NORMALIZING)
    # On the embeddings, and on the logits. llama.cpp looks GELU up in fp16, and keeps its cache in that type.
    tolerances: tuple = (1e-3, 5e-3)
    # Whether to compare only the direction of each token's embedding.
    ignores_lengths: bool = False

    @property
    def media(self):
        return picture(*self.size) if self.size else sound()


TEXT = SMALL | {"vocab_size": VOCABULARY}
ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP = ENCODER | {"image_size": 56, "patch_size": 7}
QWEN2_TEXT = TEXT | {"rope_parameters": {"rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
QWEN3_TEXT = TEXT | {"rope_parameters": {"rope_theta": 100.0, "mrope_section": [3, 3, 2]}}
QWEN35_TEXT = QWEN3_TEXT | HYBRID | {"head_dim": 64}
# The deep stack must end before the last layer.
QWEN3_TEXT |= {"num_hidden_layers": 3}
QWEN = {"depth": 4, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
QWEN2 = {"depth": 2, "embed_dim": 32, "num_heads": 2, "hidden_size": 64}
QWEN35 = QWEN | {"num_position_embeddings": 64}
QWEN3 = QWEN35 | {"deepstack_visual_indexes": [1, 2]}
GEMMA_TEXT = TEXT | {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA4_TEXT = GEMMA_TEXT | {"global_head_dim": 16, "hidden_size_per_layer_input": 0}
# llama.cpp lets a picture's tokens see each other, except in the two smallest models.
GEMMA4_TEXT |= {"use_bidirectional_attention": "vision"}
GEMMA4 = ENCODER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 32}
CONFORMER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 96}
HEARING = {"audio_config": CONFORMER | {"subsampling_conv_channels": [128, 4]}, "audio_token_id": AUDIO_TOKEN}
UNIFIED = {"mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 8}
UNIFIED_HEARING = {"audio_config": {}, "audio_token_id": AUDIO_TOKEN}
LLAMA = TEXT | {"model_type": "llama"}
ONE_TILE = NORMALIZING | {"size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 56}}
LFM2_TEXT = TEXT | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
SIGLIP2 = ENCODER | {"num_patches": 64}
WITH_BIASES = {"multimodal_projector_bias": True, "spatial_merge_size": 3}
LFM25 = {"projector_hidden_size": 96, "projector_use_layernorm": False}

GEMMA4_CASES = {
    "gemma4": Case("gemma4", GEMMA4_TEXT, GEMMA4 | {"standardize": True}, _gemma4_inputs, (144, 96), {}, {}),
    "gemma4, clipped": Case(
        "gemma4", GEMMA4_TEXT, GEMMA4 | {"use_clipped_linears": True}, _gemma4_inputs, (96, 144), HEARING, {}
    ),
}
CASES = {
    "qwen2_vl": Case("qwen2_vl", QWEN2_TEXT, QWEN2, _qwen_inputs, (112, 84)),
    "qwen2_5_vl": Case(
        "qwen2_5_vl", QWEN2_TEXT, QWEN | {"fullatt_block_indexes": [1, 3]}, _qwen_inputs, (168, 140)
    ),
    "qwen3_vl": Case("qwen3_vl", QWEN3_TEXT, QWEN3, _qwen_inputs, (128, 128)),
    "qwen3_vl_moe": Case("qwen3_vl_moe", QWEN3_TEXT | EXPERTS, QWEN3, _qwen_inputs, (128, 128)),
    "qwen3_5": Case("qwen3_5", QWEN35_TEXT, QWEN35, _qwen_inputs, (128, 128)),
    "qwen3_5_moe": Case("qwen3_5_moe", QWEN35_TEXT | SHARED, QWEN35, _qwen_inputs, (128, 128)),
    "gemma3": Case("gemma3", GEMMA_TEXT, SIGLIP, _gemma3_inputs, (56, 56), {"mm_tokens_per_image": 16}),
    "gemma3, square layers": Case(
        "gemma3",
        GEMMA_TEXT,
        SIGLIP | {"intermediate_size": 32},
        _gemma3_inputs,
        (56, 56),
        {"mm_tokens_per_image": 4},
    ),
    # b9222 normalizes a token after the last projection, and transformers before it.
    **{
        name: replace(case, ignores_lengths=True, tolerances=(1e-3, 2e-2))
        for name, case in GEMMA4_CASES.items()
    },
    "gemma4, sound": Case(
        "gemma4", GEMMA4_TEXT, GEMMA4, _gemma4_audio_inputs, None, HEARING, {}, tolerances=(6e-3, 1e-2)
    ),
    "mistral3": Case("mistral3", TEXT, ENCODER | {"patch_size": 14}, _pixtral_inputs, (112, 84)),
    "mistral3, with biases": Case(
        "mistral3", TEXT, ENCODER | {"hidden_act": "silu"}, _pixtral_inputs, (144, 96), WITH_BIASES
    ),
    "idefics3": Case("idefics3", LLAMA, SIGLIP, _idefics3_inputs, (56, 56), {}, ONE_TILE),
    "smolvlm": Case("smolvlm", LLAMA, SIGLIP, _idefics3_inputs, (56, 56), {"scale_factor": 4}, ONE_TILE),
    "lfm2_vl": Case("lfm2_vl", LFM2_TEXT, SIGLIP2, _lfm2_inputs, (192, 96), {"projector_hidden_size": 96}),
    "lfm2_vl, 2.5": Case("lfm2_vl", LFM2_TEXT, SIGLIP2, _lfm2_inputs, (128, 128), LFM25),
}
# llama.cpp b9222 lacks these, or computes them otherwise.
NEWER_CASES = {
    **GEMMA4_CASES,
    "qwen2_5_vl, resized": replace(CASES["qwen2_5_vl"], size=(150, 130)),
    "qwen3_vl, stretched positions": Case("qwen3_vl", QWEN3_TEXT, QWEN3, _qwen_inputs, (192, 96)),
    "qwen4_exp": Case("qwen4_exp", TEXT | QWEN4, QWEN35, _qwen_inputs, (128, 128)),
    "gemma4_unified": Case(
        "gemma4_unified", GEMMA4_TEXT, UNIFIED, _gemma4_inputs, (144, 96), UNIFIED_HEARING, {}
    ),
    "gemma4_unified, sound": Case(
        "gemma4_unified", GEMMA4_TEXT, UNIFIED, _gemma4_audio_inputs, None, UNIFIED_HEARING, {}
    ),
}


@torch.no_grad()
def save_model(folder, case, **saving):
    """Every tensor is random and of a size that matters, so that a misplaced one shows."""
    settings = {"text_config": case.text, "vision_config": case.tower, **case.settings}
    config = hf.AutoConfig.for_model(case.model_type, **json.loads(json.dumps(settings)))
    config.image_token_id = IMAGE_TOKEN
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("input_min", "input_max")):
            # Layers that read one input have the same bounds on it.
            tensor.fill_(-1.2 if name.endswith("_min") else 1.7)
        elif name.endswith(("output_min", "output_max")):
            tensor.uniform_(1, 2).mul_(-1 if name.endswith("_min") else 1)
        elif "std_" in name:
            tensor.uniform_(0.5, 1.5)
        elif tensor.ndim == 1 and tensor.is_floating_point():
            tensor.add_(torch.randn(tensor.shape) * 0.2)
        elif "pos_emb" in name or "position_emb" in name:
            tensor.normal_(0, 0.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, tensor[0].numel() ** -0.5)
    model.save_pretrained(folder, **saving)
    save_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(f"{folder}/tokenizer.json")
    write(f"{folder}/preprocessor_config.json", case.preprocessor)
    model.end_of_row = tokenizer.token_to_id(END_OF_ROW)
    return model


def _llama_cpps_answer(model_path, mmproj_path, media, programs):
    programs = Path(programs or Path(program("llama-mtmd-cli")).resolve().parent)
    libraries = next(each for each in (programs, programs.parent / "lib") if any(each.glob("libmtmd.*")))
    with tempfile.TemporaryDirectory() as folder:
        file = write(f"{folder}/media", media.tobytes())
        size = media.shape[1::-1] if media.ndim == 3 else ()
        runner = Path(__file__).with_name("mtmd_runner.py")
        command = [sys.executable, "-I", runner, libraries, model_path, mmproj_path, file, *size]
        environment = {**os.environ, "GGML_NO_BACKTRACE": "1"}
        result = subprocess.run(list(map(str, command)), capture_output=True, timeout=300, env=environment)
    assert result.returncode == 0, result.stderr[-1500:].decode(errors="replace")
    return json.loads(result.stdout)


@torch.no_grad()
def _transformers_answer(model, case, media, tokens):
    """Gives what the language model receives for the picture or sound, and the logits after the prompt."""
    is_media = torch.tensor([token is None for token in tokens])
    placeholder = IMAGE_TOKEN if case.size else AUDIO_TOKEN
    ids = torch.tensor([[placeholder if token is None else token for token in tokens]])
    if case.model_type == "mistral3":
        row = case.size[0] // model.config.vision_config.patch_size // model.config.spatial_merge_size
        ids[0, is_media.nonzero()[row :: row + 1]] = model.end_of_row
    received = {}
    decoder = getattr(model.model, "language_model", None) or model.model.text_model
    with decoder.register_forward_pre_hook(lambda _, __, given: received.update(given), with_kwargs=True):
        logits = model(input_ids=ids, **case.inputs(model.config, media, ids)).logits[0, -1]
    embeddings = [received["inputs_embeds"][0, is_media], *(received.get("deepstack_visual_embeds") or ())]
    return torch.cat(embeddings, dim=-1), logits


class Errors(NamedTuple):
    """llama.cpp's relative errors against transformers."""

    embeddings: float
    logits: float
    # The same for the picture upside down or the sound backwards, which must be far off.
    control_embeddings: float
    control_logits: float

    def are_within(self, tolerances):
        """Tells whether the errors are small, and the controls' are not."""
        on_embeddings, on_logits = tolerances
        is_close = self.embeddings < on_embeddings and self.logits < on_logits
        return is_close and self.control_embeddings > 0.3 and self.control_logits > 3 * on_logits


def errors_in_llama_cpp(model, case, model_path, mmproj_path, programs=None):
    found = _llama_cpps_answer(model_path, mmproj_path, case.media, programs)
    errors = []
    for media in (case.media, case.media[::-1]):
        embeddings, logits = _transformers_answer(model, case, media, found["tokens"])
        both = torch.tensor(found["embeddings"]).reshape(embeddings.shape), embeddings
        errors.append(
            relative_error(*(map(torch.nn.functional.normalize, both) if case.ignores_lengths else both))
        )
        errors.append(relative_error(torch.tensor(found["logits"]), logits))
    return Errors(*errors)


def errors_of(case, programs=None):
    """Saves the case's model, converts it to F32, and has the llama.cpp in that folder judge it."""
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(f"{folder}/model", case)
        hubconv.convert(f"{folder}/model", "gguf:f32", output=f"{folder}/out")
        paths = f"{folder}/out/model-F32.gguf", f"{folder}/out/mmproj-model-F32.gguf"
        return errors_in_llama_cpp(model, case, *paths, programs)
