"""The card's snippets for mlx-lm and mlx-vlm."""

import posixpath

from hubconv_core import markdown
from hubconv_core.loaders.snippets import Location, shell
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.tree import join

# The tasks that an output's hints may name.
TEXT_TASK = "text-generation"
VISION_TASK = "image-chat"


def in_lm_studio(location: Location) -> str:
    if location.repo and not location.folder:
        return f"Search for {markdown.code(location.repo)}, and download it."
    return "Move the model's folder into a new one, such as `~/.lmstudio/models/mine`."


def mlx_usage(record: OutputRecord, location: Location) -> str:
    folder = join(location.folder, record.folder)
    model = posixpath.join(".", folder) if folder else location.repo or "."
    fetching = []
    # Neither library reads a folder of a repo, so that folder is downloaded first.
    if folder and location.repo:
        fetching = [["hf", "download", location.repo, "--include", f"{folder}/*", "--local-dir", "."]]
    if record.hints.task == VISION_TASK:
        package = "mlx-vlm"
        command = [
            "mlx_vlm.generate",
            "--model",
            model,
            "--image",
            "picture.png",
            "--prompt",
            "What is this?",
        ]
    else:
        package = "mlx-lm"
        command = ["mlx_lm.generate", "--model", model, "--prompt", "What is the capital of France?"]
    advice = f"It is for Macs with Apple silicon. LM Studio is built on {package} too."
    return f"{advice}\n\n{shell(['pip', 'install', package], *fetching, command)}"
