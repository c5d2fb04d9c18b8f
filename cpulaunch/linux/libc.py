"""The few system calls that the standard library lacks."""

import ctypes
import os
import struct
from collections.abc import Iterable, Sequence

_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_MFD_CLOEXEC = 1
_MPOL_BIND = 2

_libc = ctypes.CDLL(None, use_errno=True)

# Classic BPF, as seccomp and sockets take it: (operation, jump if true, jump if false, operand).
Instruction = tuple[int, int, int, int]
LOAD_WORD, LOAD_HALF_WORD, LOAD_BYTE = 0x20, 0x28, 0x30
ADD, AND, MODULO, MULTIPLY, SHIFT_RIGHT = 0x04, 0x54, 0x94, 0x24, 0x74
KEEP, ADD_KEPT, SKIP = 0x07, 0x0C, 0x05
IF_EQUAL, IF_AT_LEAST = 0x15, 0x35
RETURN, RETURN_RESULT = 0x06, 0x16


def encode(instructions: Sequence[Instruction]) -> bytes:
    return b"".join(struct.pack("HBBI", *row) for row in instructions)


class Filter:
    """A classic BPF program. `header` points into this object, which must outlive the call that takes it."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._code = ctypes.create_string_buffer(encode(instructions))
        self.header = struct.pack("HP", len(instructions), ctypes.addressof(self._code))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _prctl(option: int, value: int, pointer: bytes | None = None) -> None:
    zero = ctypes.c_ulong(0)
    _checked(_libc.prctl(option, ctypes.c_ulong(value), ctypes.c_char_p(pointer), zero, zero))


def die_with_parent(signal: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def install_seccomp(program: Filter) -> None:
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program.header)


def bind_memory(node: int) -> None:
    """Make this process take new pages from one node. The C library has no such call, so this uses libnuma's."""
    bits = 8 * ctypes.sizeof(ctypes.c_ulong)
    mask = (ctypes.c_ulong * (node // bits + 1))()
    mask[-1] = 1 << node % bits
    _checked(ctypes.CDLL("libnuma.so.1", use_errno=True).set_mempolicy(_MPOL_BIND, mask, ctypes.c_ulong(node + 2)))


def nameless_file(label: str) -> int:
    """Open a file in memory. A Python built for an old C library, as conda's is, has no `os.memfd_create`."""
    try:
        return _checked(_libc.memfd_create(label.encode(), _MFD_CLOEXEC))
    except (AttributeError, OSError):  # The C library is that old, or a sandbox forbids it.
        return os.open(os.environ.get("TMPDIR") or "/tmp", os.O_TMPFILE | os.O_RDWR, 0o600)


def signalfd(signals: Iterable[int]) -> int:
    mask = ctypes.create_string_buffer(128)
    for signal in signals:
        _checked(_libc.sigaddset(mask, int(signal)))
    return _checked(_libc.signalfd(-1, mask, os.O_CLOEXEC | os.O_NONBLOCK))
