"""The conversions whose weights are held to a hash. Each is the arguments of one `hubconv convert`."""

import hashlib
import json
import shlex
import shutil
from pathlib import Path

from PIL import Image

import hubconv
from hubconv.job.request import Request
from tests.released import sources

HASHES = Path(__file__).with_name("golden.json")
_PROJECTIONS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def expected():
    return json.loads(HASHES.read_text())


def hashes_of(case):
    """The SHA-256 of each weights file that the case writes, in the order of its receipt."""
    source, *words = shlex.split(case)
    options = dict(zip(words[::2], words[1::2], strict=True))
    for model in filter(None, (source, options.get("--onto"), options.get("--lora"))):
        sources.build(model)
    if "--imatrix" in options:
        sources.write_imatrix(options["--imatrix"], {f"blk.0.{name}.weight": 256 for name in _PROJECTIONS})
    if "--calibration" in options:
        shutil.copy(sources.FROZEN / options["--calibration"], ".")
    shutil.rmtree("out", ignore_errors=True)
    request = Request.from_long_options({"source": source, "output": "out", **options})
    (output,) = hubconv.convert(**vars(request)).outputs
    return [_hash(output.path / file.path) for file in output.files if file.part]


def _hash(path):
    # A PNG's bytes depend on the build of zlib. Its pixels do not.
    content = Image.open(path).tobytes() if path.suffix == ".png" else path.read_bytes()
    return hashlib.sha256(content).hexdigest()
