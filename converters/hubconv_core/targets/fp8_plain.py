"""`fp8-plain`: one rule for every model, as in the widely copied conversion script."""

from hubconv_core.dtypes import FULL_PRECISION
from hubconv_core.encoders.fp8 import E4M3, UnscaledFp8
from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item, Output
from hubconv_core.source.model import Part
from hubconv_core.targets.job import KEPT_BY_USER, Job
from hubconv_core.targets.packaging import Encoding, package
from hubconv_core.tensor import Tensor

_ENCODER = UnscaledFp8(E4M3)


def plan(job: Job) -> Output:
    def encode(part: Part) -> Encoding:
        items = [_item(tensor, keep) for tensor, keep in job.tensors(part)]
        cast = [item.tensor for item in items if not item.kept]
        convolutions = sum(tensor.size for tensor in cast if len(tensor.shape) == 4)
        if job.loader == "transformers" and convolutions > 0.9 * sum(tensor.size for tensor in cast):
            raise HubconvError(
                f"{part.weights.label} is nearly all convolutions, and unscaled fp8 can ruin such a network.",
                Phrase("Use --to=fp16, or --for=native to cast it anyway."),
            )
        return Encoding(items)

    return package(
        job, encode, "unscaled float8_e4m3fn for every tensor with 2+ dimensions and 1024+ elements"
    )


def _item(tensor: Tensor, keep: bool) -> Item:
    if keep:
        return Item(tensor, kept=KEPT_BY_USER)
    if tensor.dtype not in FULL_PRECISION:
        return Item(tensor, kept="not floating point")
    if len(tensor.shape) < 2 or tensor.count < 1024:
        return Item(tensor, kept="under 2 dimensions or 1024 elements")
    return Item(tensor, _ENCODER)
