"""Find a program as `execvp` would, and tell beforehand why it would not start.

numactl exits 1 whatever went wrong, and both it and taskset hand an unknown format to a shell.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Literal

from cpulaunch.errors import NotExecutableError, NotFoundError

_ELF_MAGIC = b"\x7fELF"
_PT_INTERP = 3


def _candidates(name: str, environ: Mapping[str, str]) -> Iterator[str]:
    folders = [""] if "/" in name else environ.get("PATH", os.defpath).split(":")
    return (path for folder in folders if name and os.path.exists(path := os.path.join(folder, name)))


def which(name: str, environ: Mapping[str, str]) -> str | None:
    runnable = (path for path in _candidates(name, environ) if os.path.isfile(path) and os.access(path, os.X_OK))
    return next(runnable, None)


def require(name: str, environ: Mapping[str, str]) -> str:
    """Return the program's path, or raise the error that stands for exit status 126 or 127."""
    path = which(name, environ)
    if path is None:
        if blocked := next(_candidates(name, environ), None):
            hint = "name a program, not a folder" if os.path.isdir(blocked) else "make it so with chmod +x"
            raise NotExecutableError(f"{blocked!r} is not executable", hint)
        hint = f"write ./{name} for the file in this folder" if os.path.isfile(name) else "check its spelling and PATH"
        raise NotFoundError(f"command not found: {name!r}", hint)
    head = _head(path)
    if head is None:
        return path  # Executable but unreadable: only the kernel can tell.
    loader = None
    if head.startswith(b"#!"):
        loader = head[2:].partition(b"\n")[0].replace(b"\t", b" ").strip(b" ").partition(b" ")[0]
    elif head.startswith(_ELF_MAGIC):
        loader = _elf_loader(head)
    elif b"\0" not in head:
        raise NotExecutableError(f"{path!r} has no #! line", "add one, or put its interpreter before it")
    if loader is not None and (b"\0" in loader or not (os.path.isfile(loader) and os.access(loader, os.X_OK))):
        hint = "save it with Unix line endings" if loader.endswith(b"\r") else "install that, or correct the file"
        raise NotExecutableError(f"{path!r} needs the interpreter {os.fsdecode(loader)!r}, which is missing", hint)
    return path


def _head(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read(4096)
    except OSError:
        return None


def _elf_loader(head: bytes) -> bytes | None:
    """Return the dynamic loader that a 64-bit program names, if it does so in its first page."""
    order: Literal["little", "big"] = "little" if head[5:6] == b"\1" else "big"

    def number(offset: int, size: int) -> int:
        return int.from_bytes(head[offset : offset + size], order)

    table, entry_size, entries = number(32, 8), number(54, 2), number(56, 2)
    for entry in (table + index * entry_size for index in range(entries) if head[4] == 2):
        start, size = number(entry + 8, 8), number(entry + 32, 8)
        if number(entry, 4) == _PT_INTERP and start + size <= len(head):
            return head[start : start + size].rstrip(b"\0")
    return None


def is_native(path: str) -> bool:
    """Tell whether a program or library is built for the same word size and processor as this interpreter."""
    theirs, ours = _head(path) or b"", _head(sys.executable) or b""
    return theirs.startswith(_ELF_MAGIC) and (theirs[4:6], theirs[18:20]) == (ours[4:6], ours[18:20])


def is_foreign(path: str) -> bool:
    """Tell whether a program is neither a script nor built for this machine. The kernel may still have an emulator."""
    head = _head(path)
    return head is not None and not head.startswith(b"#!") and not is_native(path)
