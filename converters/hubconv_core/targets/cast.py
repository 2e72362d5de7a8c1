"""`bf16`, `fp16` and `fp32`: every floating-point tensor, in every part."""

from collections.abc import Mapping
from typing import Any

from hubconv_core.dtypes import FULL_PRECISION
from hubconv_core.encoders.base import Cast
from hubconv_core.globs import Globs
from hubconv_core.plan import Item, Output
from hubconv_core.source.model import Part, sign_of_quantization
from hubconv_core.targets.job import KEPT_BY_USER, Job
from hubconv_core.targets.packaging import Encoding, package
from hubconv_core.tensor import Tensor

_TYPES = {"bf16": ("BF16", "bfloat16"), "fp16": ("F16", "float16"), "fp32": ("F32", "float32")}
# Their activations pass 65,504 even though their weights do not.
_OVERFLOW_IN_FP16 = ("gemma3", "gemma4", "mt5", "umt5")


def plan(job: Job) -> Output:
    dtype, torch_name = _TYPES[job.target.name]
    cast = Cast(dtype)

    def encode(part: Part) -> Encoding:
        if sign_of_quantization(part.checkpoint, part.config):
            return Encoding([Item(tensor, kept="already quantized") for tensor, _ in job.tensors(part)])
        never_cast = Globs(part.match.family.never_cast)

        def item(tensor: Tensor, keep: bool) -> Item:
            if keep or tensor.dtype not in FULL_PRECISION:
                return Item(tensor, kept=KEPT_BY_USER if keep else "not floating point")
            if tensor.dtype == dtype:
                return Item(tensor, kept=f"already {dtype}")
            if dtype != "F32" and never_cast.match(tensor.name, part.match.prefix):
                return Item(tensor, kept="needs its precision")
            return Item(tensor, cast)

        items = [item(tensor, keep) for tensor, keep in job.tensors(part)]
        config = part.config
        if part.library != "transformers":
            return Encoding(items)
        if dtype == "F16" and config["model_type"].startswith(_OVERFLOW_IN_FP16):
            note = f"{config['model_type']} overflows when it computes in fp16, so its config asks for bf16."
            return Encoding(items, with_dtype(config, "bfloat16"), [note])
        return Encoding(items, with_dtype(config, torch_name))

    return package(job, encode, f"floating-point tensors cast to {torch_name}", all_parts=True)


def with_dtype(config: Mapping[str, Any], torch_name: str) -> dict[str, Any]:
    """transformers loads in the config's dtype, and sub-models in their own config's."""
    updated = dict(config)
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            updated[key] = torch_name
        elif key.endswith("_config") and isinstance(value, dict):
            updated[key] = with_dtype(value, torch_name)
    return updated
