#!/usr/bin/env bash
# Names the two caches: the install, and the kernels that Numba compiles at their first use.
set -euo pipefail
source "$(dirname "$0")/common.sh"

# A `container:` job has another system than its runner, and the install links to any Python that it found.
describe_system() {
    uname -sm
    cat /etc/os-release || true
    uv python find --no-project --no-config --system --no-managed-python "$python_versions" || true
}

# Only a guess, which keeps torch out of the cache of jobs that never need it. install.sh adds what is missing.
kind=base
extra_keys='"(fit|imatrix|evaluate|ray)"'
if [[ -n $INPUT_FIT$INPUT_IMATRIX$INPUT_RAY || $INPUT_EVALUATE == true || $INPUT_JOB =~ $extra_keys ]]; then
    kind=extras
fi

# Kernels are compiled for one CPU, and GitHub's runners have several.
describe_cpu() {
    grep -m 2 -E '^(model name|flags|Features)' /proc/cpuinfo || sysctl -n machdep.cpu.brand_string || true
}

version="$(source_digest)-$(describe_system 2>/dev/null | digest)"
any_kernels="hubconv-kernels-$version-$(describe_cpu 2>/dev/null | digest)-"

cat >>"$GITHUB_OUTPUT" <<END
folder=$RUNNER_TEMP
install=hubconv-install-$version-$kind
any-kernels=$any_kernels
kernels=$any_kernels$(digest <<<"$INPUT_TO $INPUT_FOR $INPUT_JOB")
END
