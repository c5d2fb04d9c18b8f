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

# Libraries that size their thread pool when they load, by a part of their file name.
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
_SYSTEM_PREFIXES = "/usr/local", "/usr", "/"


def loaded_pools() -> list[str]:
    """Name the threaded libraries that this process has loaded."""
    mappings = processes.read(os.getpid(), "maps").splitlines()
    files = {os.fsdecode(line.rpartition(b"/")[2]) for line in mappings}
    loaded = set()
    for part, name in _POOLS.items():
        if any(part in file for file in files):
            loaded.add(name)
    return sorted(loaded)


def find(name: str, environ: Mapping[str, str], program: str | None = None) -> str | None:
    """Return a library's path. The environment that holds `program` is searched before the system."""
    for folder in _folders(environ, program):
        files = _listed(folder)
        for stem in LIBRARIES[name].stems:
            for file in files:
                if not file.startswith(stem) or not re.fullmatch(rf"{stem}\.so[.0-9]*", file):
                    continue
                path = os.path.abspath(os.path.join(folder, file))
                if executables.is_native(path):
                    return path
    return None


def _listed(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _folders(environ: Mapping[str, str], program: str | None) -> Iterator[str]:
    for folder in environ.get("LD_LIBRARY_PATH", "").split(":"):
        if folder:
            yield folder
    for prefix in _prefixes(environ, program):
        lib = os.path.join(prefix, "lib")
        for name in _listed(lib):
            if "-linux-" in name and "." not in name:  # such as Debian's x86_64-linux-gnu
                yield os.path.join(lib, name)
        yield lib + "64"
        yield lib


def _prefixes(environ: Mapping[str, str], program: str | None) -> list[str]:
    """List the folders that may hold a `lib`, from the program's own environment out to the system."""
    prefixes = []
    if program:
        bin_folder = os.path.dirname(os.path.abspath(program))
        program_prefix = os.path.dirname(bin_folder)
        if program_prefix not in _SYSTEM_PREFIXES:
            prefixes.append(program_prefix)
    for name in "VIRTUAL_ENV", "CONDA_PREFIX":
        if environ.get(name):
            prefixes.append(environ[name])
    prefixes.append(sys.prefix)
    if environ.get("HOME"):
        prefixes.append(os.path.join(environ["HOME"], ".local"))
    return [*prefixes, *_SYSTEM_PREFIXES]
