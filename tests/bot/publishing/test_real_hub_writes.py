"""Publishes to the real Hub, for whoever sets HUBCONV_TEST_TOKEN to a write token. See docs/support.md."""

import json
import os
import subprocess
import sys
import uuid

import pytest

from tests.support.files import cli, llama_folder

pytestmark = pytest.mark.network

TOKEN = os.environ.get("HUBCONV_TEST_TOKEN")
# Opt-in: it needs an account, and it creates and deletes a private repo there.
__test__ = bool(TOKEN)


def test_push_update_and_pull_request(real_environment):
    environment = {**real_environment, "HF_TOKEN": TOKEN}
    name = f"hubconv-test-{uuid.uuid4().hex[:8]}"

    def convert(*options):
        result = cli("convert", "model", "--repo", name, "--json", *options, env=environment)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["outputs"][0]

    llama_folder("model", layers=4, width=512)
    push = ("--to", "fp8", "--push", "--private")
    try:
        first = convert(*push, "--max-shard-size", "300kB")
        assert [convert(*push)["status"] for _ in range(2)] == ["published", "up to date"]
        assert cli("verify", first["url"], "--against", "model", env=environment).returncode == 0
        opened, again = (convert("--to", "fp16", "--pr") for _ in range(2))
        llama_folder("model", layers=4, width=512, seed=7)
        updated = convert("--to", "fp16", "--pr")
        assert opened["url"] == again["url"] == updated["url"]
        assert (again["status"], updated["status"], updated["notes"]) == ("up to date", "published", [])
    finally:
        script = (
            f"import huggingface_hub as h; h.delete_repo(h.whoami()['name'] + '/{name}', missing_ok=True)"
        )
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)
