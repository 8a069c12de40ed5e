# Sourced by the other scripts. Defines `install EXTRAS`, which makes .venv and installs this checkout in it.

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

install() {
    if [ ! -x .venv/bin/pip ]; then
        python=$(find_python)
        "$python" -m venv .venv
    fi
    # Installing compiles the kernels, so it is skipped while nothing that it depends on has changed.
    stamp=".venv/installed-$( (echo "$1"; cat pyproject.toml setup.py constraints.txt batch_rl/*/csrc/*.{h,cc}) | cksum | tr ' ' -)"
    if [ ! -e "$stamp" ]; then
        echo "Installing batch_rl into .venv. The first time takes a few minutes."
        .venv/bin/pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt -e ".$1"
        touch "$stamp"
    fi
}
