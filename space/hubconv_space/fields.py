"""The page's fields. Most stand for an option of `hubconv convert`, and have its name."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hubconv.job.request import Request
from hubconv_core.tables.option import options_of

OPTIONS = {option.name: option for option in options_of(Request)}
DESTINATIONS = {"download": "A download", "push": "A new repo", "pr": "A pull request"}
VISIBILITIES = {"auto": "As the source", "private": "Private", "public": "Public", "gated": "Gated"}


@dataclass(frozen=True)
class Field:
    name: str
    label: str
    example: str = ""
    help: str = ""
    choices: Mapping[str, str] = field(default_factory=dict)


_HUB_FILE = "The URL of a file on the Hub"
_GLOBS = "One pattern on each line."
MODEL_FIELDS = (
    Field(
        "lora",
        "LoRAs to bake in",
        "org/style:0.8",
        "One on each line, perhaps with a strength after a colon.",
    ),
    Field("skip-unmatched", "Skip LoRA keys that match no weight"),
    Field("onto", "Merge base", "org/base", "It fills in what a fine-tune lacks."),
    Field("revision", "Revision", "main"),
    Field("component", "Component", "transformer"),
    Field("file", "Weights file", "model.safetensors"),
)
RECIPE_FIELDS = (
    Field("imatrix", "Importance matrix", _HUB_FILE, "It lowers the loss, and allows GGUF's smallest types."),
    Field("calibration", "Calibration file", _HUB_FILE, "With it, the activations are quantized too."),
    Field("keep", "Keep in full precision", "*.embed_tokens.*", _GLOBS),
    Field("exclude", "Leave out", "*.mtp.*", _GLOBS),
    Field("tensor-type", "GGUF types by tensor", "*.ffn_down.*=Q6_K", _GLOBS),
    Field("max-shard-size", "Largest shard", "5GB"),
    Field("arch", "GGUF architecture", "flux", "For an image or video model that is not recognised."),
    Field(
        "group-size",
        "Group size",
        help="For W4A16 and MLX.",
        choices={"": "Fits the model"} | {str(size): str(size) for size in OPTIONS["group-size"].choices},
    ),
    Field("scale-search", "Scale search", choices={"": "As usual", "true": "On", "false": "Off"}),
    Field("weights-only", "Leave FP8's activations in 16 bits"),
)
FURTHER_FIELDS = (*MODEL_FIELDS, *RECIPE_FIELDS)

LABELS = {
    "source": "Model",
    "choice": "Which model?",
    "for": "Where will you run it?",
    "memory": "Memory",
    "to": "Format",
    "fit": "Fit a size",
    "destination": "Send it to",
    "repo": "Repo",
    "visibility": "Visibility",
    # A pull request has its own two, so that what was meant for a new repo never applies to it.
    "pr-repo": "Repo",
    "pr-visibility": "Visibility",
    "overwrite": "Replace files that are in the way",
    **{each.name: each.label for each in FURTHER_FIELDS},
}
