#!/usr/bin/env bash
# Installs what the tests need into .venv, then runs ruff, mypy and pytest: test.sh [--quick] [pytest's arguments]
# --quick leaves out the tests marked slow, and with them TensorFlow, PyTorch, the browser and Slurm.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
export PATH="$PWD/.venv/bin:$PATH"

if [ "${1:-}" = --quick ]; then
    install "[dev,gym,video]"
    set -- -m "not slow" "${@:2}"
else
    install_everything
    if [ -z "${BATCH_RL_TEST_SLURM:-}" ]; then
        echo "The Slurm tests will be skipped. To run them too, as root on Debian: scripts/slurm.sh scripts/test.sh"
    fi
fi

ruff check .
ruff format --check .
# mypy uses one core, so it runs beside the tests.
mypy >.venv/mypy.log 2>&1 &
types=$!
status=0
pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal "$@" || status=$?
wait "$types" || status=$?
cat .venv/mypy.log
exit "$status"
