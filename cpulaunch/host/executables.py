"""Find a program as `execvp` would, and tell beforehand why it would not start.

numactl exits 1 whatever went wrong, and both it and taskset hand an unknown format to a shell.
"""

import os
import stat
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
    return next(filter(_is_runnable, _candidates(name, environ)), None)


def require(name: str, environ: Mapping[str, str]) -> str:
    """Return the program's path, or raise the error that stands for exit status 126 or 127."""
    path = which(name, environ)
    if path is None:
        if blocked := next(_candidates(name, environ), None):
            hint = "name a program, not a folder" if os.path.isdir(blocked) else "make it executable with chmod +x"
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
    for start, size in _loader_places(head) or ():
        if start + size <= len(head):
            return head[start : start + size].rstrip(b"\0")
    return None


def _loader_places(head: bytes) -> list[tuple[int, int]] | None:
    """Return the offset and size of the loader's name: none in a static program, and None if `head` cannot tell."""
    if head[4:5] != _ELF_64_BIT:
        return None
    order: Literal["little", "big"] = "little" if head[5:6] == b"\1" else "big"

    def number(offset: int, size: int) -> int:
        return int.from_bytes(head[offset : offset + size], order)

    table = number(32, 8)  # e_phoff
    entry_size = number(54, 2)  # e_phentsize
    entries = number(56, 2)  # e_phnum
    places = []
    for index in range(entries):
        entry = table + index * entry_size
        start = number(entry + 8, 8)  # p_offset
        size = number(entry + 32, 8)  # p_filesz
        if number(entry, 4) == _PT_INTERP:
            places.append((start, size))
    if not places and table + entries * entry_size > len(head):
        return None
    return places


def is_native(path: str) -> bool:
    """Tell whether a program or library is built for the same word size and processor as this interpreter."""
    theirs = _head(path) or b""
    return theirs.startswith(_ELF_MAGIC) and _elf_target(theirs) == _elf_target(_own_head())


def _own_head() -> bytes:
    """Return the first bytes of this interpreter. Its link in /proc may be readable when its folder is not."""
    return _head(sys.executable) or _head("/proc/self/exe") or b""


def _elf_target(head: bytes) -> tuple[bytes, bytes]:
    """Return the header's word size and byte order, and its processor."""
    return head[4:6], head[18:20]


def is_foreign(path: str) -> bool:
    """Tell whether a program is neither a script nor built for this machine. The kernel may still have an emulator."""
    head = _head(path)
    return head is not None and not head.startswith(b"#!") and not is_native(path)


def behind_script(path: str) -> str:
    """Return the program that the kernel starts for `path`: a script's interpreter, or else `path` itself."""
    return next(iter(interpreter_line(path)), path)


def interpreter_line(path: str) -> list[str]:
    """Return a script's interpreter and, as one word, what follows it on the #! line. Other files have neither."""
    head = _head(path) or b""
    line = head[2:].partition(b"\n")[0]
    return os.fsdecode(line).strip().split(None, 1) if head.startswith(b"#!") and b"\0" not in line else []


def is_static(path: str) -> bool:
    head = _head(path) or b""
    return head.startswith(_ELF_MAGIC) and _loader_places(head) == []


def has_other_loader(path: str) -> bool:
    """Tell whether a program is for another processor than this interpreter, or for musl where that is for glibc."""
    head = _head(path) or b""
    if not head.startswith(_ELF_MAGIC):
        return False
    theirs, ours = _elf_loader(head), _elf_loader(_own_head())
    if theirs and ours and (b"ld-musl" in theirs) != (b"ld-musl" in ours):
        return True
    return not is_native(path)


def gains_privilege(path: str) -> bool:
    """Tell whether running a program changes this user's privileges, in which case its loader ignores LD_PRELOAD."""
    try:
        status = os.stat(path)
        if status.st_mode & stat.S_ISUID and status.st_uid != os.getuid():
            return True
        if status.st_mode & stat.S_ISGID and status.st_gid != os.getgid():
            return True
        return os.getuid() != 0 and "security.capability" in os.listxattr(path)
    except OSError:
        return False
