# What the Action's scripts share. They need only bash, uv and POSIX tools, which a bare container has too.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../../.." && pwd)
venv="$RUNNER_TEMP/hubconv"
# uv takes the machine's own Python if it is one of these, and else downloads one.
python_versions='>=3.11,<3.15'
export UV_PYTHON_INSTALL_DIR="$RUNNER_TEMP/hubconv-python"
# The workspace may hold a stranger's settings for uv.
cd "$RUNNER_TEMP"

digest() {
    cksum | tr -d ' \t'
}

source_digest() {
    (cd "$root" && find pyproject.toml bot converters -type f ! -path '*/__pycache__/*' -exec cksum {} + | sort | digest)
}
