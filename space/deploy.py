"""Uploads the Space, with hubconv's packages beside app.py so that it builds without PyPI having them."""

import argparse
import sys
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete

from hubconv.hub.client import Hub
from hubconv.job.request import Publishing
from hubconv.publishing.rights import Account
from hubconv_core.errors import HubconvError
from hubconv_core.phrases import as_flag

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = (ROOT / "converters/hubconv_core", ROOT / "bot/hubconv", ROOT / "space/hubconv_space")
SUFFIXES = (".py", ".toml", ".gz", ".html", ".css", ".js", ".svg")


def space_files() -> dict[str, Path]:
    files = {name: ROOT / "space" / name for name in ("README.md", "app.py", "requirements.txt")}
    for package in PACKAGES:
        sources = (path for path in package.rglob("*") if path.suffix in SUFFIXES)
        files |= {path.relative_to(package.parent).as_posix(): path for path in sorted(sources)}
    return {**files, "LICENSE": ROOT / "LICENSE"}


def deploy(space: str, *, private: bool) -> str:
    hub = Hub(None)
    account = Account(hub)
    space = str(Publishing.of(push=True, repo=space).repo)
    space = space if "/" in space else f"{account.name}/{space}"
    files = space_files()
    with hub.explaining(space, f"deploying {space}"):
        url = hub.api.create_repo(
            space, repo_type="space", space_sdk="gradio", private=private, exist_ok=True
        )
        existing = hub.api.list_repo_files(space, repo_type="space")
        if "app.py" in existing and "hubconv_space/server.py" not in existing:
            raise HubconvError(f"{space} holds another app.", "Choose a new name.")
        ours = tuple(f"{package.name}/" for package in PACKAGES)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, path) for name, path in files.items()),
            *(
                CommitOperationDelete(name)
                for name in existing
                if name.startswith(ours) and name not in files
            ),
        ]
        hub.api.create_commit(space, operations, repo_type="space", commit_message="Deploy hubconv")
    return str(url)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("space", help="the Space to create or update, as YOU/hubconv")
    parser.add_argument("--private", action="store_true", help="create it private")
    options = parser.parse_args()
    try:
        print(deploy(options.space, private=options.private))
    except HubconvError as error:
        sys.exit(f"Error: {error.worded(as_flag)}")


if __name__ == "__main__":
    main()
