"""A fine-tune laid over its base. Both have ComfyUI's names by now."""

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.phrases import Phrase
from hubconv_core.tensor import Checkpoint
from hubconv_core.transforms.dequantize import COMPANIONS
from hubconv_core.transforms.views import stored_as

_RESTORED = ("F32", "F16", "BF16")


def merge(tuned: Checkpoint, base: Checkpoint, base_name: str) -> tuple[Checkpoint, str]:
    """The result, and a report of what came from where."""
    shared = [name for name in tuned.tensors if name in base.tensors]
    if not shared:
        examples = " and ".join(next(iter(side.tensors), "none") for side in (tuned, base))
        raise HubconvError(
            f"The fine-tune shares no tensor names with {base_name}; theirs look like {examples}.",
            Phrase("Check that --onto is the model that it was trained from."),
        )
    tensors, restored = dict(tuned.tensors), 0
    for name in shared:
        new, old = tuned.tensors[name], base.tensors[name]
        if new.shape != old.shape:
            raise HubconvError(
                f"{name} has shape {list(new.shape)} in the fine-tune and {list(old.shape)} in {base_name}.",
                Phrase("Check that --onto is the model that it was trained from, and is not packed."),
            )
        # A quantized base does not say what the layer's dtype was.
        if (
            new.dtype != old.dtype
            and old.dtype in _RESTORED
            and new.dtype in (*_RESTORED, "F64")
            and not old.computed
        ):
            tensors[name] = stored_as(new, old.dtype)
            restored += 1
    # The base's scales for a replaced weight would be applied to the new one.
    stale = {
        name.removesuffix("weight") + suffix
        for name in shared
        if name.endswith("weight")
        for suffix in COMPANIONS
    }
    copied = {
        name: tensor for name, tensor in base.tensors.items() if name not in tensors and name not in stale
    }
    if undecoded := [name for name in copied if name.rpartition(".")[2] in COMPANIONS]:
        raise HubconvError(
            f"{base_name} is quantized in a form that hubconv cannot read ({some_of(undecoded)}).",
            "Merge onto the full-precision base.",
        )
    new_names = [name for name in tuned.tensors if name not in base.tensors]
    report = (
        f"Merged onto {base_name}: {len(shared):,} tensors replaced ({restored:,} given the base's dtype), "
        f"{len(copied):,} copied, {len(new_names):,} new"
        + (f" ({some_of(new_names)})." if new_names else ".")
    )
    config = {"config": base.metadata["config"]} if "config" in base.metadata else {}
    return Checkpoint({**tensors, **copied}, {**config, **tuned.metadata}), report
