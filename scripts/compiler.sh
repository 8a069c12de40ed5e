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
# Left out by default: tests that never reach the C++, and cases that differ only in what Python does around it.
others="xla_path or take_xla or initial_parameters or plain- or resizing"
others+=" or (fuses_only and not (twice or sizes or stopped))"
others+=" or (test_frames_are_those and not (Riverraid or Breakout or Pong or Qbert or Seaquest))"
[ $# -gt 0 ] || set -- tests/kernels tests/frames tests/sampling/test_steps.py -k "not ($others)"
"$python" -m pytest "$@"
