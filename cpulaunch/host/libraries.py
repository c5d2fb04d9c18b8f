"""Find allocators and OpenMP runtimes where virtual environments, conda and distributions put them."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cpulaunch.host import executables, processes


class Library(NamedTuple):
    """A library that can be preloaded or that `doctor` reports."""

    stems: tuple[str, ...]
    install: str


LIBRARIES = {
    "tcmalloc": Library(
        ("libtcmalloc_minimal", "libtcmalloc"), "apt install libtcmalloc-minimal4, or conda install gperftools"
    ),
    "jemalloc": Library(("libjemalloc",), "apt install libjemalloc2, or conda install jemalloc"),
    "intel-openmp": Library(("libiomp5",), "pip install intel-openmp"),
    "gnu-openmp": Library(("libgomp",), "apt install libgomp1"),
    "llvm-openmp": Library(("libomp",), "apt install libomp5"),
}

# Libraries that size their pool when they load, by a part of their file name.
_POOLS = {
    "libtorch_cpu": "torch",
    "openblas": "OpenBLAS",
    "libmkl_": "MKL",
    "libblis": "BLIS",
    "libgomp": "OpenMP",
    "libiomp": "OpenMP",
    "libomp": "OpenMP",
    "onnxruntime": "ONNX Runtime",
    "_duckdb": "DuckDB",
    "libtensorflow": "TensorFlow",
}


def loaded_pools() -> list[str]:
    """Name the threaded libraries that this process has loaded."""
    files = {os.fsdecode(line.rpartition(b"/")[2]) for line in processes.read(os.getpid(), "maps").splitlines()}
    return sorted({name for part, name in _POOLS.items() if any(part in file for file in files)})


def find(name: str, environ: Mapping[str, str], program: str | None = None) -> str | None:
    """Return a library's path. The environment that holds `program` is searched before the system."""
    for folder in _folders(environ, program):
        files = _listed(folder)
        for stem in LIBRARIES[name].stems:
            for file in files:
                path = os.path.abspath(os.path.join(folder, file))
                if file.startswith(stem) and re.fullmatch(rf"{stem}\.so[.0-9]*", file) and executables.is_native(path):
                    return path
    return None


def _listed(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _folders(environ: Mapping[str, str], program: str | None) -> Iterator[str]:
    yield from filter(None, environ.get("LD_LIBRARY_PATH", "").split(":"))
    beside = program and os.path.dirname(os.path.dirname(os.path.abspath(program)))
    home = environ.get("HOME") and os.path.join(environ["HOME"], ".local")
    own = environ.get("VIRTUAL_ENV"), environ.get("CONDA_PREFIX"), sys.prefix
    system = "/usr/local", "/usr", "/"
    for prefix in filter(None, (None if beside in system else beside, *own, home, *system)):
        lib = os.path.join(prefix, "lib")
        yield from (os.path.join(lib, name) for name in _listed(lib) if "-linux-" in name and "." not in name)
        yield from (lib + "64", lib)
