"""How a loader wants its safetensors files named."""

from hubconv_core.source.model import Model, Part
from hubconv_core.source.tree import join


class Layout:
    """Keeps the source's folders and file names, which is where `from_pretrained` looks."""

    # Whether each part is one file, with no shards and no config beside it.
    is_single_file = False

    def stem(self, model: Model, part: Part, suffix: str) -> str:
        """Gives the path of the part's weights, without shard numbers or extension.

        `suffix` names the target and any LoRAs. It is for loaders that leave the name free.
        """
        return join(part.folder, part.weights.stem)

    def names_say_the_target(self, part: Part) -> bool:
        """Tells whether `stem` uses the suffix, so that outputs for several targets can share a folder."""
        return False
