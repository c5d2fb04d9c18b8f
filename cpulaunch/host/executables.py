"""Find a program as `execvp` would, and tell beforehand why it would not start.

numactl exits 1 whatever went wrong, and both it and taskset hand an unknown format to a shell.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Literal

from cpulaunch.errors import NotExecutableError, NotFoundError

_ELF_MAGIC = b"\x7fELF"
_ELF_64_BIT = b"\2"
_PT_INTERP = 3


def _candidates(name: str, environ: Mapping[str, str]) -> Iterator[str]:
    """Yield the existing paths that `name` may mean, in the order of PATH."""
    if not name:
        return
    folders = [""] if "/" in name else environ.get("PATH", os.defpath).split(":")
    for folder in folders:
        path = os.path.join(folder, name)
        if os.path.exists(path):
            yield path


def _is_runnable(path: str | bytes) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def which(name: str, environ: Mapping[str, str]) -> str | None:
    for path in _candidates(name, environ):
        if _is_runnable(path):
            return path
    return None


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
        loader = _script_interpreter(head)
    elif head.startswith(_ELF_MAGIC):
        loader = _elf_loader(head)
    elif b"\0" not in head:
        raise NotExecutableError(f"{path!r} has no #! line", "add one, or put its interpreter before it")
    if loader is not None and (b"\0" in loader or not _is_runnable(loader)):
        hint = "save it with Unix line endings" if loader.endswith(b"\r") else "install that, or correct the file"
        raise NotExecutableError(f"{path!r} needs the interpreter {os.fsdecode(loader)!r}, which is missing", hint)
    return path


def _head(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read(4096)
    except OSError:
        return None


def _script_interpreter(head: bytes) -> bytes:
    """Return the first word of a #! line. As for the kernel, a carriage return is part of the word."""
    line = head.removeprefix(b"#!").partition(b"\n")[0]
    words = line.replace(b"\t", b" ").strip(b" ").split(b" ")
    return words[0]


def _elf_loader(head: bytes) -> bytes | None:
    """Return the dynamic loader that a 64-bit program names, if it does so in its first page."""
    if head[4:5] != _ELF_64_BIT:
        return None
    order: Literal["little", "big"] = "little" if head[5:6] == b"\1" else "big"

    def number(offset: int, size: int) -> int:
        return int.from_bytes(head[offset : offset + size], order)

    table = number(32, 8)  # e_phoff
    entry_size = number(54, 2)  # e_phentsize
    entries = number(56, 2)  # e_phnum
    for index in range(entries):
        entry = table + index * entry_size
        start = number(entry + 8, 8)  # p_offset
        size = number(entry + 32, 8)  # p_filesz
        if number(entry, 4) == _PT_INTERP and start + size <= len(head):
            return head[start : start + size].rstrip(b"\0")
    return None


def is_native(path: str) -> bool:
    """Tell whether a program or library is built for the same word size and processor as this interpreter."""
    theirs = _head(path) or b""
    ours = _head(sys.executable) or b""
    return theirs.startswith(_ELF_MAGIC) and _elf_target(theirs) == _elf_target(ours)


def _elf_target(head: bytes) -> tuple[bytes, bytes]:
    """Return the header's word size and byte order, and its processor."""
    return head[4:6], head[18:20]


def is_foreign(path: str) -> bool:
    """Tell whether a program is neither a script nor built for this machine. The kernel may still have an emulator."""
    head = _head(path)
    return head is not None and not head.startswith(b"#!") and not is_native(path)
