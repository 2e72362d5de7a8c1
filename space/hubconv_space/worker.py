"""One job, in a process of its own, so that killing it really stops the work.

It reads a line of JSON on stdin, and writes one for each update. The last has `result` or `error`, or after
a request to stop, `remarks` on what reached the Hub.
"""

import base64
import json
import os
import sys
import threading
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import hubconv
from hubconv.card.render import CARD_NAME, PICTURE_NAME
from hubconv.hub.patience import default_seconds
from hubconv.job.failures import remarks_on
from hubconv.job.process import prepare_process
from hubconv.job.request import Request
from hubconv.job.results import shared_documents
from hubconv_space.wording import error_as_json

OUTPUT_FOLDER = "output"
ARCHIVE_NAME = "result.zip"


def main() -> None:
    prepare_process()
    order = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_server, daemon=True).start()
    request = Request.from_long_options(order["request"])
    options: dict[str, Any] = vars(request) | {"output": None if request.publishes else OUTPUT_FOLDER}
    options["patience"] = default_seconds()
    try:
        result = hubconv.convert(
            **options,
            hub_only=True,
            token=order["token"],
            progress=lambda state: _send(progress=asdict(state)),
        )
    except hubconv.HubconvError as error:
        _send(error=error_as_json(error))
        return
    except KeyboardInterrupt as interruption:
        _send(remarks=remarks_on(interruption))
        return
    if not request.publishes:
        _archive(Path(OUTPUT_FOLDER))
    cards = [_card_after(output, result.outputs) for output in result.outputs]
    # A visitor has no use for the server's paths.
    outputs = [output.model_copy(update={"path": None}) for output in result.outputs]
    _send(result=result.model_copy(update={"outputs": outputs}).model_dump(mode="json"), cards=cards)


def _card_after(output: hubconv.OutputResult, outputs: list[hubconv.OutputResult]) -> dict[str, str]:
    """Gives the card of the output's folder or repo, if it is the last that goes there."""
    together = [each for each in outputs if (each.path, each.url) == (output.path, output.url)]
    if output is not together[-1]:
        return {}
    documents = shared_documents(together)
    return {
        "text": documents[CARD_NAME].decode(),
        "picture": base64.b64encode(documents.get(PICTURE_NAME, b"")).decode(),
    }


def _send(**message: object) -> None:
    print(json.dumps(message), flush=True)


def _exit_with_server() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)


def _archive(folder: Path) -> None:
    with zipfile.ZipFile(ARCHIVE_NAME, "w") as archive:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            archive.write(path, path.relative_to(folder))
            path.unlink()


if __name__ == "__main__":
    main()
