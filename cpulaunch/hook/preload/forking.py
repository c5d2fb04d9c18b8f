"""Fork a worker, and give it all that an exec would have. supervisor/processes/template.py is the other end."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import struct
import sys
import time

from ..protocol import Forked, Order

_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_MM, _PR_SET_NO_NEW_PRIVS = 1, 22, 35, 38
_PR_SET_MM_MAP, _SECCOMP_MODE_FILTER = 14, 2
_BPF_INSTRUCTION_SIZE = 8
_MOST_DESCRIPTORS = 4
_CANNOT_START = 125

_libc = ctypes.CDLL(None, use_errno=True)
_libc.sbrk.restype = _libc.malloc.restype = ctypes.c_void_p


def _prctl(*arguments: int) -> None:
    padded = (*arguments, 0, 0, 0, 0)[:5]
    if _libc.prctl(*map(ctypes.c_ulong, padded)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _lasting_copy(data: bytes) -> int:
    """Return the address of a copy that is never freed."""
    address: int = _libc.malloc(ctypes.c_size_t(len(data) + 1))
    ctypes.memmove(address, data, len(data))
    return address


def _receive_descriptors(channel: socket.socket) -> list[int]:
    messages = channel.recvmsg(1, socket.CMSG_SPACE(_MOST_DESCRIPTORS * struct.calcsize("i")))[1]
    return [descriptor for _, _, data in messages for descriptor in memoryview(data).cast("i")]


def wait_for(child: int) -> None:
    with contextlib.suppress(ChildProcessError):  # The caller ignores SIGCHLD.
        os.waitpid(child, 0)


def release_free_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def serve_forks(channel: socket.socket) -> socket.socket:
    """Fork a worker at each request. Only the workers return, each with its own connection to the launcher."""
    while True:
        descriptors = _receive_descriptors(channel)
        if not descriptors:
            os._exit(0)
        connection = socket.socket(fileno=descriptors[0])
        if _fork_an_orphan():
            return connection
        connection.close()


def _fork_an_orphan() -> bool:
    """Fork twice, so that the launcher adopts the worker. Return True in the worker, once it is adopted."""
    try:
        intermediate = os.fork()
    except OSError:
        return False  # The launcher sees the connection close.
    if intermediate:
        wait_for(intermediate)
        return False
    intermediate, is_worker = os.getpid(), False
    try:
        is_worker = not os.fork()
    finally:
        if not is_worker:
            os._exit(0)
    while os.getppid() == intermediate:
        time.sleep(0.001)
    return True


def become_worker(connection: socket.socket, channel: socket.socket, launcher: int) -> Order:
    """Receive the launcher's Order, apply it to this process, and return it. Exit if none comes."""
    try:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != launcher:
            raise ConnectionError
        connection.sendall(Forked(pid=os.getpid()).line())
        descriptors = _receive_descriptors(connection)
        with connection, connection.makefile("rb") as file:
            order = Order.read(file.readline())
    except (OSError, ValueError):
        os._exit(_CANNOT_START)
    if order.own_session:
        os.setsid()
    channel.close()  # Under --listen it has kept the socket's number free.
    for target, source in zip(order.descriptors, descriptors):
        os.dup2(source, target)
        os.close(source)
    if order.cpus:
        os.sched_setaffinity(0, order.cpus)
    if order.fence:
        _install_fence(bytes.fromhex(order.fence))
    for name in order.unset:
        os.environ.pop(name, None)
    os.environ.update(order.variables)
    command = _take_arguments(order.arguments)
    with contextlib.suppress(OSError, KeyError):  # This kernel's /proc goes on showing the template's.
        _show_in_proc(command)
    return order


def _install_fence(code: bytes) -> None:
    header = struct.pack("HP", len(code) // _BPF_INSTRUCTION_SIZE, _lasting_copy(code))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, _lasting_copy(header))


def _take_arguments(arguments: list[str]) -> list[bytes]:
    """Replace the template's arguments, and return the whole command line."""
    with open("/proc/self/cmdline", "rb") as file:
        words = file.read().split(b"\0")[:-1]
    head = len(words) - len(sys.argv[1:])
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[head:] = arguments
    sys.argv[1:] = arguments
    return [*words[:head], *map(os.fsencode, arguments)]


def _show_in_proc(command: list[bytes]) -> None:
    """Make /proc show this command and the current variables in place of the template's. That takes no privilege."""
    arguments = b"".join(word + b"\0" for word in command)
    variables = b"".join(b"%s=%s\0" % pair for pair in os.environb.items())
    start = _lasting_copy(arguments + variables)
    middle = start + len(arguments)
    with open("/proc/self/stat", "rb") as file:
        fields = dict(enumerate(file.read().rpartition(b")")[2].split(), 3))  # numbered as in proc(5)
    start_code, end_code, start_stack, start_data, end_data, start_brk = (
        int(fields[number]) for number in (26, 27, 28, 45, 46, 47)
    )
    layout = struct.Struct("11QPIi")  # the kernel's prctl_mm_map; the last three leave auxv and exe alone
    address = _lasting_copy(bytes(layout.size))
    unchanged = start_code, end_code, start_data, end_data, start_brk, _libc.sbrk(ctypes.c_long(0)), start_stack
    ctypes.memmove(
        address, layout.pack(*unchanged, start, middle, middle, middle + len(variables), 0, 0, -1), layout.size
    )
    _prctl(_PR_SET_MM, _PR_SET_MM_MAP, address, layout.size)
