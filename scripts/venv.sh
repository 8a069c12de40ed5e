# Sourced by the other scripts. `install EXTRAS` makes .venv and installs this checkout in it, and
# `install_everything` adds all that the full tests need.

# Modules are compiled on first import, which is quicker than compiling all of them on installing.
unset PYTHONDONTWRITEBYTECODE

find_python() {
    for candidate in "${PYTHON:-python3}" python3.{15,14,13,12,11} python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "batch_rl needs Python 3.11 or newer. Install one, or name it: PYTHON=/path/to/python $0" >&2
    return 1
}

# Makes .venv, with uv in it, which installs several times faster than pip.
make_venv() {
    if [ ! -x .venv/bin/pip ]; then
        python=$(find_python)
        "$python" -m venv .venv
    fi
    [ -x .venv/bin/uv ] || .venv/bin/pip install --quiet --disable-pip-version-check uv==0.13.15
}

# uv_install VENV ARGUMENTS. uv does not read pip's settings, so it is told of any mirror or folder of wheels.
uv_install() {
    local index links
    index=${PIP_INDEX_URL:-$(.venv/bin/pip config get global.index-url 2>/dev/null || true)}
    links=${PIP_FIND_LINKS:-$(.venv/bin/pip config get global.find-links 2>/dev/null || true)}
    local arguments=(--quiet --python "$1/bin/python")
    for link in $links; do arguments+=(--find-links "$link"); done
    # A mirror's URL may hold a password, so it is kept off the command line.
    (
        [ -z "$index" ] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}
        .venv/bin/uv pip install "${arguments[@]}" "${@:2}"
    )
}

install() {
    make_venv
    # Installing compiles the kernels, so it is skipped while nothing that it depends on has changed.
    stamp=".venv/installed-$( (echo "$1"; cat pyproject.toml setup.py constraints.txt batch_rl/*/csrc/*.{h,cc}) | cksum | tr ' ' -)"
    if [ ! -e "$stamp" ]; then
        echo "Installing batch_rl into .venv. The first time takes a minute or two."
        # Dopamine asks for the OpenCV build that needs a display's libraries, and it would overwrite ours.
        echo opencv-python >.venv/excluded.txt
        uv_install .venv -c constraints.txt --excludes .venv/excluded.txt --reinstall-package batch_rl -e ".$1"
        touch "$stamp"
    fi
}

# These get an environment of their own, since d3rlpy and rliable need older versions of other libraries.
install_peers() {
    # rliable's `arch` does not import with pandas 3. The second line is what batch_rl and the Atari wrappers need.
    local packages=(
        torch==2.13.0 d3rlpy==2.8.1 rliable==1.2.0 'pandas<3' stable-baselines3==2.9.2
        ale-py deflate gymnasium msgspec opencv-python-headless platformdirs psutil
    )
    local stamp
    stamp=".venv/peers/installed-$(echo "${packages[*]}" | cksum | tr ' ' -)"
    if [ -z "${BATCH_RL_PEER_PYTHON:-}" ] && [ ! -e "$stamp" ]; then
        echo "Installing PyTorch, d3rlpy, rliable and stable-baselines3 into .venv/peers."
        .venv/bin/python -m venv --without-pip .venv/peers
        uv_install .venv/peers "${packages[@]}"
        touch "$stamp"
    fi
}

# XLA's compiler for GPUs, which needs no GPU. It has a folder of its own, since JAX would try to start its plugin.
install_gpu_compiler() {
    local packages=({jax,jaxlib,jax-cuda12-pjrt,jax-cuda12-plugin}==0.10.2 nvidia-cuda-nvcc-cu12==12.9.86)
    local stamp
    stamp=".venv/gpu_compiler/installed-$(echo "${packages[*]}" | cksum | tr ' ' -)"
    if [ "$(uname)" = Linux ] && [ ! -e "$stamp" ]; then
        uv_install .venv --no-deps --target .venv/gpu_compiler "${packages[@]}"
        touch "$stamp"
    fi
}

# An older ale-py, whose saved states are not this one's. The tests make frames with it.
install_other_ale() {
    [ -d .venv/other_ale/ale_py ] || uv_install .venv --no-deps --target .venv/other_ale ale-py==0.11.2
}

install_everything() {
    make_venv
    install_peers &
    local peers=$!
    install "[dev,dopamine,gym,hf,minari,s3,video,wandb]"
    install_gpu_compiler
    install_other_ale
    wait "$peers"
    export BATCH_RL_PEER_PYTHON=${BATCH_RL_PEER_PYTHON:-$PWD/.venv/peers/bin/python}
}
