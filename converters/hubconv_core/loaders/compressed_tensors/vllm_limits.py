"""The schemes and shapes that vLLM 0.36 has no way to load.

The paths in the comments are under vllm/model_executor/layers/quantization/.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hubconv_core.errors import HubconvError
from hubconv_core.loaders.compressed_tensors.forms import PACKED_INTEGERS, PLAIN_INTEGERS, Form, Inputs
from hubconv_core.loaders.compressed_tensors.vllm_layers import layers_of
from hubconv_core.models.settings import TEXT_CONFIG, sub_config
from hubconv_core.models.vllm_models import Cut
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item
from hubconv_core.source.model import Part
from hubconv_core.tables.schemes import FP8, FP8_BLOCK, INT8, NVFP4
from hubconv_core.tensor import Spec

NO_SCALES = "vLLM builds it without scales"
BESIDE_A_KEPT_LAYER = "vLLM fuses it with a layer that is kept"
BLOCKS_STRADDLE = f"vLLM fuses it in parts whose heights {FP8_BLOCK.block} does not divide"
MISFITS = (NO_SCALES, BESIDE_A_KEPT_LAYER, BLOCKS_STRADDLE)
# Marlin's kernel for experts pads every size but the model's width (utils/marlin_utils.py).
_MARLIN_WIDTH = 128
_KEEP_EXPERTS = Phrase("--keep={}", "*.experts")


def layer_misfit(part: Part, form: Form, weight: Spec) -> str | None:
    """Says why vLLM could not load this one weight quantized."""
    layers = layers_of(part)
    layer = layers.layer(weight.name)
    if layer and not layer.takes_scales:
        return NO_SCALES
    joined = layers.joined_with(weight)
    if any(part.reason_to_keep(part.checkpoint.tensors[each.name]) for each in joined):
        return BESIDE_A_KEPT_LAYER
    if form.scheme is not FP8_BLOCK:
        return None
    # A block of scales must not span two parts of a matrix (utils/fp8_utils.py). An expert has two.
    if layers.stack_of(weight.name):
        heights = [weight.shape[0]]
    elif layer and layer.cut:
        heights = _heights_within(weight, layer.cut, part.config)[:-1]
    else:
        heights = [each.shape[0] for each in joined[:-1]]
    return BLOCKS_STRADDLE if any(height % FP8_BLOCK.block for height in heights) else None


def _heights_within(weight: Spec, cut: Cut, config: Mapping[str, Any]) -> list[int]:
    rows = weight.shape[0]
    if cut is Cut.HALVES:
        return [rows // 2] * 2
    settings = sub_config(config, TEXT_CONFIG) or config
    heads = settings.get("num_attention_heads") or settings.get("n_head")
    shared_heads = 1 if settings.get("multi_query") else settings.get("num_key_value_heads") or heads
    if not (isinstance(heads, int) and isinstance(shared_heads, int) and min(heads, shared_heads) > 0):
        return [rows // 3] * 3
    head_size = rows // (heads + 2 * shared_heads)
    return [heads * head_size, shared_heads * head_size, shared_heads * head_size]


def scheme_refusals(form: Form) -> Iterator[HubconvError]:
    # compressed_tensors/compressed_tensors.py asserts this as it parses the config.
    if form.format == PLAIN_INTEGERS and form.inputs is Inputs.UNTOUCHED:
        yield HubconvError(
            "vLLM reads integer weights without quantized inputs only if they are packed.",
        )
    if form.format == PACKED_INTEGERS and form.inputs is not Inputs.UNTOUCHED:
        yield HubconvError(f"vLLM reads {form.scheme.name} experts only if they are not packed.")


def expert_refusals(form: Form, experts: Sequence[Item]) -> Iterator[HubconvError]:
    """Yields why vLLM has no method for these quantized experts (compressed_tensors_moe/)."""
    if not experts:
        return
    if form.inputs is Inputs.CALIBRATED and form.scheme is not NVFP4:
        yield HubconvError(
            f"vLLM cannot load {form.scheme.name} experts with calibrated input scales.",
            Phrase("Leave --calibration out, or use {}.", _KEEP_EXPERTS),
        )
    if form.inputs is Inputs.UNTOUCHED and form.scheme in (FP8, FP8_BLOCK):
        yield HubconvError(
            f"vLLM cannot load {form.scheme.name} experts unless their inputs are quantized too.",
            Phrase("In a model that generates text they are, without --weights-only."),
            Phrase("Otherwise use --to=w4a16, or {}.", _KEEP_EXPERTS),
        )
    if form.inputs is Inputs.UNTOUCHED and form.scheme is INT8:
        width = _width_of(experts)
        if width % _MARLIN_WIDTH:
            yield HubconvError(
                f"vLLM loads int8 experts only in a model whose width {_MARLIN_WIDTH} divides, and this "
                f"one's is {width}.",
                Phrase("Use --to=fp8 or w4a16."),
            )
    # With an overall scale of 1 block scales are tiny, and utils/marlin_utils_fp4.py zeroes them in fp16.
    if form.scheme is NVFP4 and not all(item.encoder.needs_peak for item in experts):
        yield HubconvError(
            "vLLM needs an overall scale for NVFP4 experts, and may compute garbage without one.",
        )


def _width_of(experts: Sequence[Item]) -> int:
    """Gives the number of inputs of an expert's up projection."""
    ups = (item for item in experts if not item.tensor.name.endswith(("down_proj.weight", "w2.weight")))
    return next(ups, experts[0]).tensor.shape[-1]
