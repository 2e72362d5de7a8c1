"""What hubconv must know about a kind of tower to write it into an mmproj."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from hubconv_core.blob import Blob
from hubconv_core.formats.gguf import Value
from hubconv_core.loaders.llama_cpp.model_config import MAX_LAYERS, ModelConfig, unsupported
from hubconv_core.loaders.llama_cpp.vision.preprocessor import PREPROCESSOR_FILES, Preprocessor
from hubconv_core.loaders.llama_cpp.vision.slots import Slot
from hubconv_core.tensor import Tensor

TowerKeys = dict[str, Value]
# llama.cpp has only the tanh approximation, which is within 0.0005 of the exact function.
GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_DEVIATION = (0.26862954, 0.26130258, 0.27577711)
SCALE_FACTOR = "clip.vision.projector.scale_factor"
SPATIAL_MERGE_SIZE = "clip.vision.spatial_merge_size"
# llama.cpp refuses a larger `image_size`.
MAX_IMAGE_SIZE = 8192
_OTHER_FEED_FORWARD_LAYER = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What llama.cpp wants stated of every tower."""

    width: int
    feed_forward: int
    layers: int
    heads: int
    epsilon: float


class Tower(ABC):
    # `vision` or `audio`, as in llama.cpp's keys and in the name of its section of config.json.
    modality: ClassVar[str]
    # Its section of processor_config.json.
    preprocessor_section: ClassVar[str]
    # llama.cpp's name for its graph.
    projector: ClassVar[str]
    # Whether the mmproj may hold a second tower, so that each names its projector under its own modality.
    shares_file: ClassVar[bool] = False
    # The source's top-level modules that make up the tower.
    modules: ClassVar[tuple[str, ...]]
    # Other prefixes that checkpoints have, each with the one that `slots` uses in its place.
    prefixes: ClassVar[Mapping[str, str]] = {}
    # transformers leaves a nested config's defaults out of config.json.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # The values that llama.cpp's graph assumes.
    assumes: ClassVar[Mapping[str, object]] = {}
    # The files that it may read.
    reads: ClassVar[tuple[str, ...]] = PREPROCESSOR_FILES

    def __init__(self, config: ModelConfig, files: Mapping[str, Blob], embedding: Tensor) -> None:
        """Takes the whole config.json, and the language model's token embedding."""
        self.config = config
        self.settings = config.section(f"{self.modality}_config").over(self.defaults)
        self.files = files
        self.preprocessor = Preprocessor(files, self.preprocessor_section)
        self.embedding = embedding
        self.text_width = embedding.shape[1]
        for key, value in self.assumes.items():
            self.settings.require(key, value)
        self.sizes = self.read_sizes()

    @abstractmethod
    def read_sizes(self) -> Sizes: ...

    @abstractmethod
    def slots(self) -> list[Slot]: ...

    def extra_tensors(self) -> list[Tensor]:
        """Gives the tensors that come from outside the tower's own modules."""
        return []

    def keys(self) -> TowerKeys:
        """Gives the keys, and refuses the settings that they cannot state. A subclass adds its own."""
        own = f"clip.{self.modality}"
        return {
            f"clip.has_{self.modality}_encoder": True,
            f"{own if self.shares_file else 'clip'}.projector_type": self.projector,
            f"{own}.projection_dim": self.text_width,
            f"{own}.embedding_length": self.sizes.width,
            f"{own}.feed_forward_length": self.sizes.feed_forward,
            f"{own}.block_count": self.sizes.layers,
            f"{own}.attention.head_count": self.sizes.heads,
            f"{own}.attention.layer_norm_epsilon": self.sizes.epsilon,
        }

    def head_width(self, multiple: int = 1) -> int:
        """Gives the width of an attention head, which llama.cpp takes to be an even share of the tower's."""
        if self.sizes.width % (self.sizes.heads * multiple):
            raise unsupported(f"{self.sizes.heads} heads in a tower of width {self.sizes.width}")
        return self.sizes.width // self.sizes.heads


class VisionTower(Tower):
    modality = "vision"
    preprocessor_section = "image_processor"
    # The defaults of transformers' image processor.
    normalizes: ClassVar[bool] = True
    usual_mean: ClassVar[Sequence[float]] = (0.5, 0.5, 0.5)
    usual_deviation: ClassVar[Sequence[float]] = (0.5, 0.5, 0.5)

    @property
    def patch(self) -> int:
        return self.settings.count("patch_size", most=MAX_IMAGE_SIZE)

    @property
    def image_size(self) -> int:
        """Gives the side of a picture. A tower that takes any size states one only because it must."""
        return self.settings.count("image_size", most=MAX_IMAGE_SIZE)

    def keys(self) -> TowerKeys:
        mean, deviation = self.preprocessor.mean_and_deviation(
            self.usual_mean, self.usual_deviation, normalizes=self.normalizes
        )
        return super().keys() | {
            "clip.vision.image_size": self.image_size,
            "clip.vision.patch_size": self.patch,
            "clip.vision.image_mean": mean,
            "clip.vision.image_std": deviation,
        }

    def sizes_under_usual_names(self, epsilon: float) -> Sizes:
        return Sizes(
            width=self.settings.count("hidden_size"),
            feed_forward=self.settings.count("intermediate_size"),
            layers=self.settings.count("num_hidden_layers", most=MAX_LAYERS),
            heads=self.settings.count("num_attention_heads"),
            epsilon=epsilon,
        )

    def activation_keys(self) -> TowerKeys:
        """States the blocks' `hidden_act`. With no key, llama.cpp takes the quick GELU."""
        name = self.settings.values.get("hidden_act")
        if name in GELUS:
            return {"clip.use_gelu": True}
        if name in ("silu", "swish"):
            return {"clip.use_silu": True}
        if name != "quick_gelu":
            raise unsupported(f"hidden_act = {str(name)[:100]}")
        return {}

    def require_rope(self, theta: float) -> None:
        """Refuses any rotary embedding but llama.cpp's, which turns by row and by column from that base."""
        self.head_width(multiple=4)
        for settings in (self.settings, *map(self.settings.section, ("rope_parameters", "rope_scaling"))):
            settings.require("rope_theta", theta)
            settings.require("rope_type", "default", "axial")

    def against_swapping(self, block: list[Slot]) -> list[Slot]:
        """Swaps the names of a block's two feed-forward layers, if they are square.

        Old files of some kinds had them the wrong way round. llama.cpp tells those by the shape of
        `ffn_down`, so it swaps square layers too.
        """
        if self.sizes.feed_forward != self.sizes.width:
            return block
        swapped = []
        for slot in block:
            layer, _, kind = slot.name.partition(".")
            swapped.append(replace(slot, name=f"{_OTHER_FEED_FORWARD_LAYER.get(layer, layer)}.{kind}"))
        return swapped
