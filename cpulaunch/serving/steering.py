"""The classic BPF programs that choose a socket of an SO_REUSEPORT group for each new connection.

A program returns a position in the group. Attaching one needs no privilege.
"""

import socket
from collections.abc import Set as AbstractSet

from cpulaunch.linux import libc
from cpulaunch.linux.libc import (
    ADD,
    AND,
    IF_AT_LEAST,
    IF_EQUAL,
    LOAD_BYTE,
    LOAD_HALF_WORD,
    LOAD_WORD,
    MODULO,
    RETURN,
    RETURN_RESULT,
    Instruction,
)

_SO_ATTACH_FILTER, _SO_ATTACH_REUSEPORT_CBPF = 26, 51
_TCP_FLAGS, _SYN, _WHOLE_PACKET = 13, 0x02, 0xFFFFFFFF
_RANDOM_NUMBER = 0xFFFFF000 + 56  # SKF_AD_OFF + SKF_AD_RANDOM
_IP_HEADER = 0xFFF00000  # SKF_NET_OFF
_IP_HEADER_SIZES = {socket.AF_INET: 20, socket.AF_INET6: 40}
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


def except_for(visitor: socket.socket, position: int, program: list[Instruction]) -> list[Instruction]:
    """Send a bound socket of our own to `position`, by its port, and everyone else through `program`."""
    source_port = _IP_HEADER + _IP_HEADER_SIZES[visitor.family]
    return [
        (LOAD_HALF_WORD, 0, 0, source_port),
        (IF_EQUAL, 0, 1, visitor.getsockname()[1]),
        (RETURN, 0, 0, position),
        *program,
    ]


def admit_nobody_new(listener: socket.socket) -> None:
    """Drop each attempt to connect, and let the handshakes that are under way finish."""
    program = [
        (LOAD_BYTE, 0, 0, _TCP_FLAGS),
        (AND, 0, 0, _SYN),
        (IF_EQUAL, 0, 1, _SYN),
        (RETURN, 0, 0, 0),
        (RETURN, 0, 0, _WHOLE_PACKET),
    ]
    compiled = libc.Filter(program)
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, compiled.header)


def attach(member: socket.socket, program: list[Instruction]) -> None:
    """Give the program to the group that `member` belongs to."""
    compiled = libc.Filter(program)
    member.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, compiled.header)
