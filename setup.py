"""Builds the optional native code, and ships configs/ inside the package. Metadata is in pyproject.toml."""

import importlib.util
import os
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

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


class BuildAfresh(build_ext):
    """Removes the last build first. If this one failed, that one would be run with Python code that it does not fit."""

    def run(self) -> None:
        for extension in self.extensions:  # With --inplace, these are the copies in the source tree.
            Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        super().run()

    def build_extension(self, extension: Extension) -> None:
        Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        super().build_extension(extension)


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def library(package: str, *flags: str) -> Extension:
    """A plain shared library for ctypes, so that the build needs no Python headers."""
    sources = Path("batch_rl", package, "csrc")
    return Extension(
        f"batch_rl.{package}.csrc.native",
        sources=sorted(path.as_posix() for path in sources.glob("*.cc")),
        depends=sorted(path.as_posix() for path in sources.glob("*.h")),
        # No -march: the instruction set is picked at run time. No -ffast-math: NaN must survive.
        extra_compile_args=["-std=c++17", "-O3", "-g0", "-fno-wrapv", "-fvisibility=hidden", *flags],
        language="c++",
        py_limited_api=True,
        optional=not is_set("BATCH_RL_REQUIRE_KERNELS"),
    )


def libraries() -> list[Extension]:
    if is_set("BATCH_RL_NO_KERNELS"):
        return []
    # A fused multiply-add would round frames differently on CPUs that have one.
    found = [library("frames", "-ffp-contract=off")]
    if (jaxlib := importlib.util.find_spec("jaxlib")) and jaxlib.origin:
        headers = Path(jaxlib.origin).parent / "include"
        found.append(library("kernels", "-ffp-contract=fast", "-isystem", str(headers)))
    return found


# One wheel serves every Python from 3.11 on. Free-threaded builds have no such tag.
wheel = {} if sysconfig.get_config_var("Py_GIL_DISABLED") else {"py_limited_api": "cp311"}
setup(
    ext_modules=libraries(),
    cmdclass={"build_ext": BuildAfresh, "build_py": BuildWithConfigs},
    options={"bdist_wheel": wheel},
)
