#!/usr/bin/env bash
# Unpacks a commit into build/commits/, compiles its kernels, and prints the folder: checkout.sh COMMIT
# With that folder on PYTHONPATH, Python imports that commit's batch_rl. It uses $PYTHON, or else .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$PWD/.venv/bin/python}
if ! commit=$(git rev-parse --quiet --verify --end-of-options "${1:-}^{commit}"); then
    echo "'${1:-}' is not a commit of this repository. In a shallow clone, run: git fetch --unshallow" >&2
    exit 1
fi
folder=$PWD/build/commits/$commit
if [ ! -e "$folder/.built" ]; then
    echo "Building $1 in $folder." >&2
    mkdir -p "$folder"
    git archive "$commit" | tar -x -C "$folder"
    (cd "$folder" && "$python" setup.py --quiet egg_info build_ext --inplace >&2)
    touch "$folder/.built"
fi
echo "$folder"
