"""The prompts to calibrate on, and others to judge the result on."""

import re
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from hubconv.calibration.request import CalibrationRequest
from hubconv.job.access import Access
from hubconv_core.errors import HubconvError, missing_extra, some_of
from hubconv_core.phrases import Phrase

MAX_PROMPTS_FILE_BYTES = 100_000_000
# The last of each built-in set are never calibrated on.
_HELD_OUT = 3
_USUAL_COLUMNS = ("prompt", "caption", "text")


def prompts_for(
    request: CalibrationRequest, access: Access, *, is_pipeline: bool
) -> tuple[list[str], list[str]]:
    built_in = _lines(Path(__file__).with_name("picture_prompts.txt" if is_pipeline else "text_prompts.txt"))
    prompts = built_in[:-_HELD_OUT]
    held_out = built_in[-_HELD_OUT:]
    if request.prompts_file:
        prompts = _lines(request.prompts_file)
    elif request.dataset:
        prompts = _from_dataset(request.dataset, request.calib_size, access)
    if not (prompts := [prompt for prompt in prompts if prompt not in held_out][: request.calib_size]):
        raise HubconvError(
            f"{request.prompts_file or request.dataset} has no prompts.", "Give one on each line or row."
        )
    return prompts, held_out


def _lines(path: Path) -> list[str]:
    if not path.is_file() or path.stat().st_size > MAX_PROMPTS_FILE_BYTES:
        raise HubconvError(
            f"{path} is not a file of at most {MAX_PROMPTS_FILE_BYTES:,} bytes.",
            Phrase("Check --prompts-file."),
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise HubconvError(f"{path.name} is not UTF-8 text.", "Save it as UTF-8.") from None
    return [line.strip() for line in text.split("\n") if line.strip()]


def _from_dataset(text: str, count: int, access: Access) -> list[str]:
    """Reads prompts from the dataset `NAME[:COLUMN]`, and fetches only the rows that are needed."""
    if not find_spec("datasets"):
        raise missing_extra("calibrate", Phrase("--dataset"))
    import datasets

    name, _, column = re.sub(r"^(https?://[^/]+/|hf://)datasets/", "", text).partition(":")
    try:
        splits = datasets.load_dataset(name.rstrip("/"), streaming=True, token=access.hub.token or False)
        rows = list(islice(splits.get("train", next(iter(splits.values()))), count))
    except Exception as error:
        raise HubconvError(
            f"The dataset {name} cannot be read ({type(error).__name__}).",
            Phrase("Check its name and your access, or use --prompts-file."),
        ) from error
    columns = {key.lower(): key for row in rows[:1] for key, value in row.items() if isinstance(value, str)}
    chosen = next(
        (columns[key] for key in ([column.strip().lower()] if column else _USUAL_COLUMNS) if key in columns),
        None,
    )
    if chosen is None:
        raise HubconvError(
            f"Name the column of {name} that holds prompts, as in {name}:COLUMN.",
            f"Its text columns are: {some_of(columns.values(), 10)}.",
        )
    return [row[chosen].strip() for row in rows if (row[chosen] or "").strip()]
