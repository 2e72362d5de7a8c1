#!/usr/bin/env bash
# Installs hubconv from this checkout into $RUNNER_TEMP/hubconv. Only a job that runs a model gets torch.
set -euo pipefail

root=$(cd "$(dirname "$0")/../../.." && pwd)
venv="$RUNNER_TEMP/hubconv"

install() {
    "$venv/bin/uv" pip install --quiet --no-config --python "$venv/bin/python" "$@"
}

"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv
install "$root"

extras=$("$venv/bin/python" -I -m hubconv.cli.action --extras)
if [[ -n $extras ]]; then
    # PyTorch's own index has a small build for a runner with no GPU. One behind a mirror cannot reach it.
    install --torch-backend auto "${root}[$extras]" || install "${root}[$extras]"
fi
