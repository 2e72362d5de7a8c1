#!/usr/bin/env bash
# Installs hubconv from this checkout into $RUNNER_TEMP/hubconv. Only a job that runs a model gets torch.
set -euo pipefail

root=$(cd "$(dirname "$0")/../../.." && pwd)
venv="$RUNNER_TEMP/hubconv"
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv
"$venv/bin/uv" pip install --quiet --no-config --python "$venv/bin/python" "$root"

extras=$("$venv/bin/python" -I -m hubconv.cli.action --extras)
if [[ -n $extras ]]; then
    # uv chooses torch's small build for the CPU, unless the runner has a GPU.
    UV_TORCH_BACKEND=${UV_TORCH_BACKEND:-auto} \
        "$venv/bin/uv" pip install --quiet --no-config --python "$venv/bin/python" "${root}[$extras]"
fi
