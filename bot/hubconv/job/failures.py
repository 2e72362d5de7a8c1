"""Operating-system errors as sentences, and what a failed job leaves behind."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hubconv_core.errors import OutsideFailure


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        explained = _explained(error)
        add_remarks(explained, remarks_on(error))
        raise explained from error


def _explained(error: OSError) -> OutsideFailure:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return OutsideFailure("The disk filled up.", "Free some space, then run again.")
    place = f" ({error.filename})" if error.filename else ""
    return OutsideFailure(
        f"A file could not be read or written: {error.strerror or error}{place}.",
        "Check the path and its permissions.",
    )


def add_remarks(error: BaseException, remarks: Sequence[str]) -> None:
    """Attaches sentences on what the job did finish, or left behind, to any failure, Ctrl-C included."""
    for remark in remarks:
        error.add_note(remark)


def remarks_on(error: BaseException) -> list[str]:
    return list(getattr(error, "__notes__", ()))
