#!/usr/bin/env bash
# Installs hubconv from this checkout, without torch, into $RUNNER_TEMP/hubconv.
set -euo pipefail

root=$(cd "$(dirname "$0")/../../.." && pwd)
venv="$RUNNER_TEMP/hubconv"
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv
"$venv/bin/uv" pip install --quiet --no-config --python "$venv/bin/python" "$root"
