#!/usr/bin/env bash
# Installs hubconv from this checkout into $RUNNER_TEMP/hubconv, unless the cache has brought it back.
# Only a job that runs a model gets torch.
set -euo pipefail
source "$(dirname "$0")/common.sh"

install() {
    uv pip install --quiet --no-config --compile-bytecode --python "$venv/bin/python" "$@"
}

# The last test fails if the Python that the cached install links to is gone.
if [[ ! -f $venv/source || $(<"$venv/source") != "$(source_digest)" || ! -x $venv/bin/python ]]; then
    uv venv --quiet --no-project --no-config --clear --python "$python_versions" "$venv"
    install --reinstall-package hubconv "$root"
    source_digest >"$venv/source"
fi

extras=$("$venv/bin/python" -I -m hubconv.cli.action --extras)
if [[ -n $extras ]]; then
    # PyTorch's own index has a small build for a runner with no GPU. One behind a mirror cannot reach it.
    install --torch-backend auto "${root}[$extras]" || install "${root}[$extras]"
fi
