"""The other side of failsafe.py. It runs as a script, and imports only built-in modules to stay small."""

import _socket
import array
import marshal
import os
import select

_SO_ATTACH_REUSEPORT_CBPF = 51
_INSTRUCTION_SIZE = 8


def attach(descriptor: int, program: bytes) -> None:
    code, member = array.array("B", program), _socket.socket(fileno=descriptor)
    # struct sock_fprog: a short, padded to the width of the pointer that follows
    length = array.array("H", [len(program) // _INSTRUCTION_SIZE]).tobytes()
    pointer = array.array("L", [code.buffer_info()[0]]).tobytes()
    try:
        member.setsockopt(_socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, length.ljust(len(pointer), b"\0") + pointer)
    except OSError:
        return  # The launcher has closed that port.
    finally:
        member.detach()


def main() -> None:
    channel = _socket.socket(fileno=0)
    while True:
        order, extras, _, _ = channel.recvmsg(1 << 20, 4096)
        if not order:
            return
        descriptors = array.array("i", extras[0][2] if extras else b"")
        seconds, programs = marshal.loads(order)
        if programs and not select.select([channel], [], [], seconds)[0]:
            for descriptor, program in zip(descriptors, programs, strict=True):
                attach(descriptor, program)
            channel.send(b".")
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    main()
