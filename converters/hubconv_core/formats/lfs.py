"""Git LFS pointers, which a clone leaves in place of large files."""

from hubconv_core.errors import HubconvError

MAX_POINTER_BYTES = 1024


def refuse_pointer(name: str, content: bytes) -> None:
    if content.startswith(b"version https://git-lfs"):
        raise HubconvError(
            f"{name} is a Git LFS pointer, not the file itself.",
            "Run `git lfs pull` in that folder, or give the repo's ID as the source.",
        )
