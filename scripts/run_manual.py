"""Runs the manual's shell and Python examples as a new user would, in order, in an empty folder.

It uses the batch_rl of the Python that runs it, so it can check a wheel or another Python. Training is cut to a few
hundred steps, and Weights & Biases stays offline. An example that needs a missing extra is named and skipped.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
# In the order in which one page's examples make the data for the next. own-agent.md has a test of its own.
PAGES = (
    "install ../README catalogue expert reading offline comparing jobs protocol publishing mending python agents "
    "agent-parts settings datasets migrating"
)
# What an example needs, by a piece of its text.
MODULES = {
    "import torch": "torch",
    "from torch": "torch",
    "import d3rlpy": "d3rlpy",
    "from dopamine": "dopamine",
    "make_env": "gymnasium",
    "--wandb": "wandb",
}
SHORT = " ".join(
    f"--gin_bindings={binding}"
    for binding in (
        "Runner.num_iterations=2",
        "Runner.training_steps=400",
        "Runner.max_steps_per_episode=100",
        "Runner.evaluation_steps=1",
        "Runner.num_eval_envs=1",
    )
)
# Stands before each shell example. The quickstart's data keeps its size, since other examples read it.
SHORTENER = f"""
batch-rl() {{
    case "$*" in
        *quickstart.gin* | *--dry_run*) command batch-rl "$@" ;;
        train* | launch*) command batch-rl "$@" {SHORT} ;;
        collect*) command batch-rl "$@" --steps=400 ;;
        evaluate*) command batch-rl "$@" --episodes=2 ;;
        bench*) command batch-rl "$@" --seconds=5 ;;
        *) command batch-rl "$@" ;;
    esac
}}
"""
OFFLINE = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}


def missing(code: str) -> str | None:
    if "pip install" in code or "scripts/" in code:
        return "it installs or tests batch_rl"
    if "import old/" in code:
        return "it needs a copy of the 2019 data"
    lacking = [name for text, name in MODULES.items() if text in code and not importlib.util.find_spec(name)]
    return f"it needs {lacking[0]}" if lacking else None


def run_page(page: str, folder: Path) -> bool:
    """Returns whether all examples worked. A page's Python examples build on each other, and so run as one program."""
    text = (REPOSITORY / "docs" / f"{page}.md").read_text(encoding="utf-8")
    examples = []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", text, re.S):
        if reason := missing(code):
            print(f"{page}: skipped an example, as {reason}")
        else:
            examples.append((language, code))
    commands = [["bash", "-ec", SHORTENER + code] for language, code in examples if language == "sh"]
    if program := "\n".join(code for language, code in examples if language == "python"):
        (folder / "example.py").write_text(program, encoding="utf-8")
        commands.append([sys.executable, "example.py"])
    environment = os.environ | {f"WANDB_{name}": value for name, value in OFFLINE.items()}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    began, log = time.monotonic(), folder / f"{Path(page).name}.log"
    with log.open("w") as output:
        options = {"cwd": folder, "env": environment, "stdout": output, "stderr": output, "check": False}
        failed = sum(subprocess.run(command, **options).returncode != 0 for command in commands)
    print(
        f"{page}: {failed} of {len(commands)} failed, in {time.monotonic() - began:.0f} s. See {log}",
        flush=True,
    )
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", type=Path, help="where to work; default: a new temporary folder, which is kept"
    )
    parser.add_argument("--pages", nargs="+", default=PAGES.split(), help="default: all")
    flags = parser.parse_args()
    folder = (flags.folder or Path(tempfile.mkdtemp(prefix="batch_rl_manual_"))).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    results = [run_page(page, folder) for page in flags.pages]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
