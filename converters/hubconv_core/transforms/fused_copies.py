"""Leaves out the layers that diffusers' `fuse_qkv_projections` adds beside the ones that they repeat."""

import re

from hubconv_core.errors import some_of
from hubconv_core.source.model import Part

_FUSED = re.compile(r"(?P<attention>.+)\.to_(?P<added>added_)?q?kv\.\w+")


def without_fused_copies(part: Part, notes: list[str]) -> Part:
    """Keeps only the separate q, k and v, as `from_pretrained` does."""
    tensors = part.checkpoint.tensors
    copies = {name for name in tensors if _repeated_key(name) in tensors}
    if not copies:
        return part
    notes.append(
        f"{part.weights.label} was saved with fused copies of its q, k and v ({some_of(sorted(copies))}). "
        "They were left out, as diffusers leaves them out when it loads the model."
    )
    return part.with_tensors({name: tensor for name, tensor in tensors.items() if name not in copies})


def _repeated_key(name: str) -> str | None:
    """Names the key projection that a fused layer of this name would be a copy of."""
    found = _FUSED.fullmatch(name)
    if not found:
        return None
    layer = "add_k_proj" if found["added"] else "to_k"
    return f"{found['attention']}.{layer}.weight"
