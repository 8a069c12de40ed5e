"""Builds the optional CPU kernels, and ships configs/ inside the package. Metadata is in pyproject.toml."""

import importlib.util
import os
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

SOURCES = Path("batch_rl/kernels/csrc")
CONFIGS = Path("configs")


class BuildWithConfigs(build_py):
    """Copies configs/ to batch_rl/_configs/. An editable install reads the originals."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        for source in sorted(CONFIGS.rglob("*.gin")):
            target = Path(self.build_lib, "batch_rl", "_configs", source.relative_to(CONFIGS))
            self.mkpath(str(target.parent))
            self.copy_file(str(source), str(target))


def kernels() -> list[Extension]:
    jaxlib = importlib.util.find_spec("jaxlib")
    if os.environ.get("BATCH_RL_NO_KERNELS", "0") not in ("", "0") or not (jaxlib and jaxlib.origin):
        return []
    headers = Path(jaxlib.origin).parent / "include"
    # A plain shared library for ctypes, so that the build needs no Python headers.
    extension = Extension(
        "batch_rl.kernels.csrc.native",
        sources=sorted(path.as_posix() for path in SOURCES.glob("*.cc")),
        depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
        # No -march: the instruction set is picked at run time. No -ffast-math: NaN must survive.
        extra_compile_args=[
            *("-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-wrapv", "-fvisibility=hidden"),
            *("-isystem", str(headers)),
        ],
        language="c++",
        py_limited_api=True,
        optional=True,
    )
    return [extension]


# One wheel serves every Python from 3.11 on. Free-threaded builds have no such tag.
wheel = {} if sysconfig.get_config_var("Py_GIL_DISABLED") else {"py_limited_api": "cp311"}
setup(ext_modules=kernels(), cmdclass={"build_py": BuildWithConfigs}, options={"bdist_wheel": wheel})
