"""Importing this takes the working directory off the path of `python -m batch_rl`, as `batch-rl` has it.

That directory may be a run from someone else, and a numpy.py in it would run before any check. This module uses only
what Python has loaded already.
"""

import os
import sys


def _is_the_main_module() -> bool:
    # While Python looks for the module of -m, sys.argv is "-m" and the arguments that follow the module's name.
    if sys.argv[:1] != ["-m"] or sys.flags.safe_path:
        return False
    name = sys.orig_argv[-len(sys.argv)]
    return (name.partition("m")[2] if name.startswith("-") else name).partition(".")[0] == "batch_rl"


if _is_the_main_module() and sys.path[0] != os.path.dirname(os.path.dirname(__file__)):
    del sys.path[0]
