"""The classic BPF programs that choose a socket of an SO_REUSEPORT group for each new connection.

A program returns a position in the group. Attaching one needs no privilege.
"""

import contextlib
import functools
import socket
from collections.abc import Sequence
from collections.abc import Set as AbstractSet

from cpulaunch.linux import libc
from cpulaunch.linux.libc import (
    ADD,
    ADD_KEPT,
    IF_AT_LEAST,
    IF_EQUAL,
    KEEP,
    LOAD_BYTE,
    LOAD_HALF_WORD,
    LOAD_WORD,
    MODULO,
    MULTIPLY,
    RETURN,
    RETURN_RESULT,
    SHIFT_RIGHT,
    SKIP,
    Instruction,
)
from cpulaunch.linux.loop import EVENT_READ, is_ready

_SO_ATTACH_REUSEPORT_CBPF = 51
_RANDOM_NUMBER = 0xFFFFF000 + 56  # SKF_AD_OFF + SKF_AD_RANDOM
_IP_HEADER = 0xFFF00000  # SKF_NET_OFF
_IP_HEADER_SIZES = {socket.AF_INET: 20, socket.AF_INET6: 40}
_IPV4_SOURCE, _IPV6_SOURCE = 12, 8
_SCATTER = 0x9E3779B1  # Multiplying by it moves a change in any bit into the high ones.
_TRIALS = 16  # Unsteered, all of them reach the chosen socket once in 65,536 times.
_OUT_OF_RANGE = 0xFFFFFFFF  # makes the kernel choose by its own hash


def among(positions: AbstractSet[int]) -> list[Instruction]:
    """Pick evenly among `positions`. With none, leave the choice to the kernel.

    For {1, 4}: draw 0 or 1, add 1 to skip position 0, and add 2 more to what is then at least 2.
    """
    if not positions:
        return [(RETURN, 0, 0, _OUT_OF_RANGE)]
    program = [(LOAD_WORD, 0, 0, _RANDOM_NUMBER), (MODULO, 0, 0, len(positions))]
    expected = 0
    for position in sorted(positions):
        if position > expected:
            program += [(IF_AT_LEAST, 0, 1, expected), (ADD, 0, 0, position - expected)]
        expected = position + 1
    return [*program, (RETURN_RESULT, 0, 0, 0)]


def by_client(positions: Sequence[int]) -> list[Instruction]:
    """Pick among `positions` by a hash of the client's address."""
    ipv6 = [(LOAD_WORD, 0, 0, _IP_HEADER + _IPV6_SOURCE)]
    for offset in 4, 8, 12:
        word = LOAD_WORD, 0, 0, _IP_HEADER + _IPV6_SOURCE + offset
        ipv6 += [(MULTIPLY, 0, 0, _SCATTER), (KEEP, 0, 0, 0), word, (ADD_KEPT, 0, 0, 0)]
    program = [(LOAD_BYTE, 0, 0, _IP_HEADER), (IF_AT_LEAST, 2, 0, 6 << 4)]  # The version comes first.
    program += [(LOAD_WORD, 0, 0, _IP_HEADER + _IPV4_SOURCE), (SKIP, 0, 0, len(ipv6)), *ipv6]
    program += [(MULTIPLY, 0, 0, _SCATTER), (SHIFT_RIGHT, 0, 0, 16), (MODULO, 0, 0, len(positions))]
    for index, position in enumerate(positions[:-1]):
        program += [(IF_EQUAL, 0, 1, index), (RETURN, 0, 0, position)]
    return [*program, (RETURN, 0, 0, positions[-1])]


def except_for(client: socket.socket, position: int, program: list[Instruction]) -> list[Instruction]:
    """Send a bound socket of our own to `position`, by its port, and everyone else through `program`."""
    source_port = _IP_HEADER + _IP_HEADER_SIZES[client.family]
    return [
        (LOAD_HALF_WORD, 0, 0, source_port),
        (IF_EQUAL, 0, 1, client.getsockname()[1]),
        (RETURN, 0, 0, position),
        *program,
    ]


def attach(member: socket.socket, program: list[Instruction]) -> None:
    """Give the program to the group that `member` belongs to."""
    compiled = libc.Filter(program)
    member.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, compiled.header)


@functools.cache
def fault() -> str | None:
    """Try a program once, and return why steering does not work here. gVisor accepts one and ignores it."""
    try:
        with contextlib.ExitStack() as opened:
            spared = opened.enter_context(socket.create_server(("127.0.0.1", 0), reuse_port=True))
            address = spared.getsockname()
            opened.enter_context(socket.create_server(address, reuse_port=True))
            attach(spared, among({1}))
            for _ in range(_TRIALS):
                opened.enter_context(socket.create_connection(address, 1.0))
            return "the kernel ignores it" if is_ready(spared.fileno(), EVENT_READ) else None
    except OSError as error:
        return error.strerror or str(error)
