"""The tables of a family file that describe a denoiser's attention where names and shapes do not."""

from hubconv_core.models.entry import Entry


class InterleavedHeads(Entry):
    """Fused weights that the model's authors store as q, k and v of one head after another.

    ComfyUI reads all of q, then k, then v, under the same names and shapes.
    """

    # The `_class_name` in the config.json beside the authors' own shards.
    config_class: str
    tensors: tuple[str, ...]
    # The tensor of the same attention module whose length is the size of a head.
    head_norm: str
    # Tensors that only files made for ComfyUI have.
    stacked_if_present: tuple[str, ...] = ()


class Frequencies(Entry):
    """A table of rotary frequencies, which ComfyUI loads and diffusers computes from two settings."""

    tensor: str
    count_from: str
    base_from: str
    # These are diffusers' defaults, for a config that leaves the settings out.
    count: int
    base: float
