"""Compile the C libraries while the package is built. Without a compiler the package is built without them."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SOURCES = {"--hide-other-cpus": "hide_cpus", "--mirror": "mirror"}
# glibc declares that paths are never NULL, but a program that passes one must still get EFAULT.
_FLAGS = "-O2", "-shared", "-fPIC", "-fno-delete-null-pointer-checks"


class CompileLibrary(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        for flag, name in _SOURCES.items():
            self._build(flag, name, version, build_data)

    def _build(self, flag: str, name: str, version: str, build_data: dict[str, Any]) -> None:
        library = f"cpulaunch/native/libcpulaunch_{name}.so"
        built, in_tree = Path(self._scratch.name, f"{name}.so"), Path(self.root, library)
        fault = _compile(Path(self.root, f"cpulaunch/native/{name}.c"), built)
        if fault:
            self.app.display_warning(f"building without {flag}: {fault}")
        if version == "editable":
            in_tree.unlink(missing_ok=True)  # Writing into it would crash the programs that have it loaded.
            if not fault:
                shutil.copy(built, in_tree)
        elif not fault:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"][str(built)] = library
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def _compile(source: Path, library: Path) -> str | None:
    """Return why it failed, or None."""
    compiler = os.environ.get("CC") or next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
    flags = shlex.split(f"{os.environ.get('CFLAGS', '')} {os.environ.get('LDFLAGS', '')}")
    command = [*shlex.split(compiler), *flags, *_FLAGS, "-o", str(library), str(source), "-ldl"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return f"cannot run {compiler}: {error.strerror}"
    return f"{compiler} failed:\n{result.stderr}" if result.returncode else None
