#!/usr/bin/env bash
# Cross-compiles the native code for arm64, and runs its tests under qemu: arm64.sh [pytest's arguments]
# Python, numpy, JAX and ALE are their real arm64 builds. Needs root on Debian, and keeps all of it in build/arm64.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
install "[dev,gym,video]"
work=$PWD/build/arm64

if [ ! -e "$work/.ready" ]; then
    echo "Fetching a cross-compiler, qemu, and Python and its packages for arm64."
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq g++-aarch64-linux-gnu qemu-user mmdebstrap >/dev/null
    rm -rf "$work"
    mkdir -p "$work"
    mmdebstrap --quiet --variant=extract --architectures=arm64 --include=python3,libstdc++6 \
        "$(. /etc/os-release && echo "$VERSION_CODENAME")" "$work/root"
    version=$(readlink "$work/root/usr/bin/python3")
    requirements=$(.venv/bin/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"])')
    .venv/bin/pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt --target "$work/packages" \
        --only-binary=:all: --python-version "${version#python}" --platform=manylinux{2014,_2_{24..28}}_aarch64 \
        $requirements hypothesis pytest opencv-python-headless
    touch "$work/.ready"
fi

# A copy, since the libraries for both kinds of CPU have the same names.
rm -rf "$work/tree"
mkdir "$work/tree"
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$work/tree"
python=$PWD/.venv/bin/python
cd "$work/tree"
compiler=aarch64-linux-gnu-g++
CC=$compiler CXX=$compiler LDSHARED="$compiler -shared" LDCXXSHARED="$compiler -shared" \
    "$python" setup.py --quiet egg_info build_ext --inplace --parallel=2

export PYTHONPATH=$work/tree:$work/packages
arm64() { qemu-aarch64 -L "$work/root" "$work/root/usr/bin/python3" "$@"; }
# The tests would skip what was not built.
arm64 -c 'from batch_rl import frames, kernels; import batch_rl.frames.native, batch_rl.kernels.native
assert frames.native.library() and kernels.native.load().instruction_sets == ["portable"]'
[ $# -gt 0 ] || set -- tests/frames tests/sampling/test_steps.py tests/kernels/test_{acting,fused,torso}.py
# Under qemu a test cannot start another Python. The other two that are left out would take half an hour.
arm64 -m pytest -k "not number_of_threads and not fuses_only_where and not idle_rows" "$@"
