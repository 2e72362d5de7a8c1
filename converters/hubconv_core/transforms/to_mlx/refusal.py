"""The error for a setting with which MLX would compute another model."""

import json

from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase


def unsupported(key: str, value: object, what_mlx_does: str) -> HubconvError:
    return HubconvError(
        f"config.json has {key} = {json.dumps(value)[:200]}, and for this model type MLX {what_mlx_does}.",
        Phrase(
            "If the model works without that setting, change it in a copy. Otherwise use --for=transformers."
        ),
    )
