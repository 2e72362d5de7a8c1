"""Operating-system errors as sentences."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from hubconv_core.errors import HubconvError


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise HubconvError(
                "The disk filled up, and nothing was kept. Free some space, then run again."
            ) from error
        place = f" ({error.filename})" if error.filename else ""
        raise HubconvError(
            f"A file could not be read or written: {error.strerror or error}{place}. "
            "Check the path and its permissions."
        ) from error
