"""Ask the kernel's sock_diag when each TCP connection last carried data. It needs no privilege."""

import socket
import struct
from collections.abc import Container, Iterator

from cpulaunch.core.supervision import Connection

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_INET_DIAG_INFO = 2
_STATES = 1 << 1 | 1 << 8  # ESTABLISHED, and CLOSE_WAIT: a client may shut its sending half and still await an answer
_HEADER = struct.Struct("IHH8x")  # nlmsghdr: the length, the type and the flags
_REQUEST = struct.Struct("BBBxI48x")  # inet_diag_req_v2: the family, the protocol, the extras and the states
_SOCKET = struct.Struct("4x2s62xI")  # inet_diag_msg: the local port and the inode
_ATTRIBUTE = struct.Struct("HH")
# tcp_info: last_data_sent, last_data_recv, and then data_segs_in and data_segs_out
_INFO = struct.Struct("44xI4xI96xII")


def established(ports: Container[int]) -> Iterator[tuple[int, Connection]]:
    """Yield each connection to these local ports, with its inode. Raise OSError where the kernel does not tell."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        for family in socket.AF_INET, socket.AF_INET6:
            request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _STATES)
            kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST) + request)
            for answer in _answers(kernel):
                port, inode = _SOCKET.unpack_from(answer)
                if int.from_bytes(port, "big") in ports:
                    yield from _read_info(inode, answer[_SOCKET.size :])


def _answers(kernel: socket.socket) -> Iterator[memoryview]:
    while True:
        data = memoryview(kernel.recv(1 << 16))
        while data:
            length, kind, _ = _HEADER.unpack_from(data)
            if kind != _SOCK_DIAG_BY_FAMILY:  # The end, or an error. Each begins with a status.
                if status := -struct.unpack_from("i", data, _HEADER.size)[0]:
                    raise OSError(status, "sock_diag does not know TCP")
                return
            yield data[_HEADER.size : length]
            data = data[_aligned(length) :]


def _read_info(inode: int, attributes: memoryview) -> Iterator[tuple[int, Connection]]:
    while attributes:
        length, kind = _ATTRIBUTE.unpack_from(attributes)
        if kind == _INET_DIAG_INFO and length >= _ATTRIBUTE.size + _INFO.size:
            sent, received, segments_in, segments_out = _INFO.unpack_from(attributes, _ATTRIBUTE.size)
            yield inode, Connection(sent / 1000, received / 1000, bool(segments_out), bool(segments_in))
        attributes = attributes[_aligned(length) :]


def _aligned(length: int) -> int:
    return (length + 3) & ~3
