#!/usr/bin/env bash
# Installs what the tests need into .venv, then runs ruff, mypy and pytest: test.sh [--quick] [pytest's arguments]
# --quick leaves out the tests marked slow, and with them TensorFlow, PyTorch, the browser and Slurm.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
export PATH="$PWD/.venv/bin:$PATH"

# These get an environment of their own, since d3rlpy and rliable need older versions of other libraries.
install_peers() {
    echo "Installing PyTorch, d3rlpy and rliable into .venv/peers."
    "$(find_python)" -m venv .venv/peers
    .venv/peers/bin/pip install --quiet --disable-pip-version-check --no-compile torch==2.13.0 d3rlpy==2.8.1 \
        deflate psutil ale-py rliable==1.2.0 'pandas<3' # rliable's `arch` does not import with pandas 3.
    touch .venv/peers/installed
}

install_everything() {
    if [ -z "${BATCH_RL_PEER_PYTHON:-}" ]; then
        export BATCH_RL_PEER_PYTHON="$PWD/.venv/peers/bin/python"
        if [ ! -e .venv/peers/installed ]; then
            install_peers & # pip uses one core, so the two installs run side by side.
            peers=$!
        fi
    fi
    install "[dev,dopamine,gym,hf,minari,s3,slurm,video,wandb]"
    if ! python -c 'import cv2' 2>/dev/null; then
        # Dopamine asks for the OpenCV build that needs a display's libraries, and it overwrites ours.
        pip install --quiet --force-reinstall --no-deps -c constraints.txt opencv-python-headless
    fi
    if [ -z "${BATCH_RL_TEST_SLURM:-}" ]; then
        echo "The Slurm tests will be skipped. To run them too, as root on Debian: scripts/slurm.sh scripts/test.sh"
    fi
}

if [ "${1:-}" = --quick ]; then
    install "[dev,gym,slurm,video]"
    set -- -m "not slow" "${@:2}"
else
    install_everything
fi

ruff check .
ruff format --check .
mypy
if [ -n "${peers:-}" ]; then
    wait "$peers"
fi
pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile "$@"
