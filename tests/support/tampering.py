"""Outputs for `verify` to pass, and ways to damage one so that only its values or its config show it."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch

import hubconv
from tests.support.files import contents, write


def convert(to, **options):
    (output,) = hubconv.convert("source", to, output="out", overwrite=True, **options).outputs
    problems = hubconv.verify("out", "source").problems
    assert not problems, problems
    return output.path / output.files[0].path


def problems_after_rehashing():
    receipt = json.loads(Path("out/hubconv.json").read_text())
    files = contents("out")
    (output,) = receipt["outputs"]
    for file in output["files"]:
        file.update(bytes=len(files[file["path"]]), sha256=hashlib.sha256(files[file["path"]]).hexdigest())
    if output["error"]:
        output["error"]["worst"] = dict.fromkeys(output["error"]["worst"], 9.0)
    write("out/hubconv.json", receipt)
    return " ".join(hubconv.verify("out", "source").problems)


def edit_json(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    write(path, content)


def awkward_rows(generator):
    """Outlier columns, mostly zeros, one sign, a constant, nothing, and sizes from tiny to large."""
    rows = generator.normal(0, 0.05, (256, 256))
    rows[:, ::37] *= 100
    rows[32:64] *= generator.random((32, 256)) < 0.03
    rows[64:96] = np.abs(rows[64:96])
    rows[96:100] = 0.25
    rows[100:104] = 0
    rows[128:] *= 10.0 ** generator.uniform(-7, 1, (128, 1))
    return torch.tensor(rows, dtype=torch.float32)
