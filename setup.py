"""Builds the native kernels. Everything else is in pyproject.toml."""

import os
import shlex
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("src/stoker/backends/native/csrc")

kernels = Extension(
    "stoker.backends.native._kernels",
    sources=sorted(str(path) for path in SOURCES.rglob("*.c")),
    depends=sorted(str(path) for path in SOURCES.rglob("*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    extra_compile_args=[
        "-std=gnu11",
        "-O2",
        "-g0",
        # Results are bit-identical only if the compiler fuses and reorders no float operation.
        "-ffp-contract=off",
        "-fno-fast-math",
        "-fno-math-errno",
        "-fvisibility=hidden",
        "-pthread",
        # Last, so that they win: CI builds with sanitizers this way.
        *shlex.split(os.environ.get("STOKER_EXTRA_CFLAGS", "")),
    ],
    extra_link_args=["-pthread"],
    libraries=["m"],
    optional=True,  # without a compiler, Stoker installs and serves on OpenVINO
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
