"""What vLLM makes of compressed-tensors, and where it fails."""

from collections.abc import Iterator

from hubconv_core.errors import HubconvError
from hubconv_core.loaders.compressed_tensors.reader import Draft, Reader
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Part


class _Vllm(Reader):
    loader = "vllm"
    title = "vLLM"

    def refusals(self, draft: Draft) -> Iterator[HubconvError]:
        groups = [(self.fused_group(draft.part, item.tensor.name), item.kept) for item in draft.items]
        kept = {group for group, reason in groups if group and reason}
        if any(group in kept for group, reason in groups if not reason):
            yield HubconvError(
                "vLLM cannot load this: it fuses q, k and v, and gate and up, and only some are quantized.",
                Phrase("Name all of them in --keep, or none."),
            )

    def fused_group(self, part: Part, weight_name: str) -> str | None:
        return part.family.fused_group(weight_name)


VLLM_READER = _Vllm()
