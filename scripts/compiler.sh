#!/usr/bin/env bash
# Builds the native code with another compiler, and runs its tests: compiler.sh clang++ [pytest's arguments]
# It works on a copy in build/, and uses $PYTHON, or else the .venv that scripts/test.sh makes.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$PWD/.venv/bin/python}
compiler=${1:?Name a C++ compiler, such as clang++.}
shift
tree=$PWD/build/$(basename "$compiler")

rm -rf "$tree"
mkdir -p "$tree"
git ls-files -z --cached --others --exclude-standard | tar -c --null -T - | tar -x -C "$tree"
cd "$tree"
export BATCH_RL_REQUIRE_KERNELS=1 PYTHONPATH=$tree
CC=$compiler CXX=$compiler "$python" setup.py --quiet egg_info build_ext --inplace
[ $# -gt 0 ] || set -- tests/kernels tests/frames
"$python" -m pytest "$@"
